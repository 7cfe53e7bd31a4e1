"""The front end: each operation's arguments, defaults and documentation, for all frameworks.

An adapter derives one object from these classes, and exports its methods as functions.
"""
