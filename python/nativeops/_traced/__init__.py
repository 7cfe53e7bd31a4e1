"""What the adapters for TensorFlow and JAX share: both trace a graph, and run it in C++."""
