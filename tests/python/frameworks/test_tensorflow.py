"""nativeops.tensorflow beside tf.nn, in graphs, in SavedModels and under tf.distribute."""

import numpy as np
import pytest
import tensorflow as tf
from framework_helpers import LABELS, close, initial_weights, recognised, utterances

import nativeops
import nativeops.tensorflow as ops
from nativeops._core.descriptions import ENTRIES
from support import ROOT, ctc_inputs, lstm_inputs, normal, python

tf.config.set_visible_devices([], "GPU")
_CPU = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(_CPU, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.mark.parametrize(
    ("is_sparse", "is_time_major", "blank"),
    [(False, True, None), (False, False, -1), (True, True, 0), (True, False, -1)],
)
def test_ctc_loss_is_tensorflows(rng, is_sparse, is_time_major, blank):
    logits, targets, lengths, _ = ctc_inputs(rng)
    logits = np.concatenate([logits, normal(rng, 9, 3, 1)], 2)
    logits = tf.constant(logits if is_time_major else logits.swapaxes(0, 1))
    counts, d_loss = np.array([3, 1, 2]), tf.constant([1, -2, 0.5])
    if is_sparse:
        targets, counts = tf.RaggedTensor.from_tensor(targets, counts).to_sparse(), None

    def both(function):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = function(targets, logits, counts, lengths, is_time_major, blank_index=blank)
        return loss, tape.gradient(loss, logits, d_loss)

    for found, expected in zip(both(ops.ctc_loss), both(tf.nn.ctc_loss), strict=True):
        close(found, expected)


def test_sparse_labels_may_have_gaps_and_empty_rows(rng):
    logits, labels = normal(rng, 6, 3, 4), tf.sparse.from_dense([[1, 0, 2], [0, 3, 1], [0, 0, 0]])
    expected = nativeops.ctc_loss(logits, [[1, 2], [3, 1], []], None, None, kind="logits").loss
    close(ops.ctc_loss(labels, logits, None, [6] * 3, blank_index=0), expected)


def test_a_v1_graph(rng):
    z, w = lstm_inputs(rng)
    mask, scores = rng.integers(0, 2, (6, 3)), np.zeros((1, 1, 3, 4))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        y = ops.lstm2(z, w, mask=tf.constant(mask))[0]
        no_path = ops.rnnt_loss(scores, [[1, 2]], [1], [2], monotonic=True, zero_infinity=True)
        close(session.run(y), nativeops.lstm2(z, w, mask=mask).y)
        assert session.run(no_path) == 0


def test_every_entry_point_has_an_op():
    from nativeops.tensorflow._ops import OPS

    assert all(hasattr(OPS, f"nativeops_{name}") for name in ENTRIES)


def test_shapes_are_inferred():
    def function(z, w, scores, targets):
        y, _, c = ops.lstm2(z, w)
        aligned = ops.ctc_align(scores, targets, kind="cost")
        loss = ops.ctc_loss(targets, scores, None, None, logits_time_major=False)
        return y, c, *tf.gradients(y, [z, w]), aligned.spans, loss, tf.gradients(loss, scores)[0]

    shapes = [None, 3, 20], [5, None], [7, None, 6]
    specs = [*map(tf.TensorSpec, shapes), tf.TensorSpec([None, 4], tf.int32)]
    found = tf.function(function, autograph=False).get_concrete_function(*specs).output_shapes
    assert [shape.as_list() for shape in found] == [
        *([None, 3, 5], [3, 5], [None, 3, 20], [5, 20]),
        *([None, 4, 2], [7], [7, None, 6]),
    ]


class Recogniser(tf.Module):
    def __init__(self, rng):
        self.weights = {name: tf.Variable(each) for name, each in initial_weights(rng).items()}

    def logits(self, x, lengths):
        w = self.weights
        y, _, _ = ops.lstm2(tf.transpose(x, [1, 0, 2]), w["w"], w_in=w["w_in"], lengths=lengths)
        return tf.transpose(y @ w["w_out"], [1, 0, 2])

    @tf.function(
        input_signature=[
            tf.TensorSpec([None, None, LABELS]),
            *(tf.TensorSpec([None] * rank, tf.int32) for rank in (1, 2, 1)),
        ]
    )
    def loss(self, x, lengths, targets, target_lens):
        logits = self.logits(x, lengths)
        return tf.reduce_sum(ops.ctc_loss(targets, logits, target_lens, lengths, False))


def gradients_of(model, batch):
    with tf.GradientTape() as tape:
        loss = model.loss(*batch)
    return tape.gradient(loss, dict(model.weights))


def test_a_recogniser_learns_under_tf_distribute(rng):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = Recogniser(rng)

    @tf.function
    def step(batch):
        def half(replica):
            return [each[replica.replica_id_in_sync_group :: 2] for each in batch]

        halves = strategy.experimental_distribute_values_from_function(half)
        summed = strategy.reduce("SUM", strategy.run(gradients_of, (model, halves)), None)
        for name, weight in model.weights.items():
            weight.assign_sub(0.03 * summed[name])
        return summed

    batch = utterances(rng, 16)
    whole = gradients_of(model, batch)
    for name, gradient in step(batch).items():
        close(gradient, whole[name], 1e-4)
    for _ in range(250):
        step(utterances(rng, 16))
    x, *rest = utterances(rng, 100)
    assert recognised(model.logits(x, rest[0]), *rest) >= 0.95


def test_a_saved_model_runs_and_trains(rng, tmp_path):
    model, batch = Recogniser(rng), utterances(rng, 3)
    scores, targets, *_ = ctc_inputs(rng)
    fsa = nativeops.hmm_fsa(targets, None)
    model.align = tf.function(
        lambda scores: ops.viterbi(scores, fsa, kind="cost").labels, [tf.TensorSpec(None)]
    )
    tf.saved_model.save(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    close(loaded.align(scores), nativeops.viterbi(scores, fsa, kind="cost").labels)
    for name, gradient in gradients_of(loaded, batch).items():
        close(gradient, gradients_of(model, batch)[name])


def test_automata_change_without_a_new_trace(rng):
    scores, targets, *_ = ctc_inputs(rng)
    edges, weights = tf.TensorSpec([4, None], tf.int32), tf.TensorSpec([None])

    @tf.function(input_signature=[ops.FsaTensors(edges, weights, tf.TensorSpec([2, 3], tf.int32))])
    def both(fsa):
        loss = ops.full_sum_loss(scores, fsa, kind="logits")
        return loss, tf.gradients(loss, fsa.weights)[0]

    for counts in ([3, 1, 2], [1, 1, 1]):
        fsa = nativeops.hmm_fsa(targets, counts, loop=0.3)
        expected = nativeops.full_sum(scores, fsa, kind="logits", weight_gradient=True)
        loss, d_weights = both(ops.FsaTensors.of(fsa))
        close(loss, expected.loss)
        close(d_weights, expected.d_weights)


def test_final_states(rng):
    scores, targets, *_ = ctc_inputs(rng)
    hmm = nativeops.hmm_fsa(targets, None)
    ends = hmm.start_end_states[1] - 1
    for costs in (None, [1, 2, 3]):
        fsa = nativeops.Fsa(hmm.edges, hmm.weights, hmm.start_end_states, ends, costs)
        expected = nativeops.full_sum(scores, fsa, kind="cost").loss
        close(ops.full_sum_loss(scores, ops.FsaTensors.of(fsa), kind="cost"), expected)


def test_staircase(rng):
    scores, options = normal(rng, 6, 3, 6), {"with_loop": True, "max_skip": 2}
    function = tf.function(
        lambda lens: ops.fast_baum_welch_staircase(scores, lens, **options),
        [tf.TensorSpec([None], tf.int64)],
    )
    expected = nativeops.fast_baum_welch_staircase(scores, [6, 4, 1], **options)
    fwdbwd, obs_scores = function([6, 4, 1])
    close(fwdbwd, expected.fwdbwd)
    close(obs_scores, expected.obs_scores)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"frame_lens is outside 0\.\.T"):
        ops.fast_baum_welch_staircase(scores, [6, 4, 1], frame_lens=[7, 4, 1])


def test_jit_compile_is_refused_with_advice_that_works(rng):
    z, w = map(tf.constant, lstm_inputs(rng))
    inner = tf.function(tf.tanh, jit_compile=True)

    def function(z):
        return ops.lstm2(inner(z), w)[0]

    with pytest.raises(NotImplementedError, match="pass jit_compile=False"):
        tf.function(function, jit_compile=True)(z)
    close(tf.function(function, jit_compile=False)(z), nativeops.lstm2(np.tanh(z), w).y)


def test_what_float32_or_int32_cannot_hold_is_refused(rng):
    z, w = lstm_inputs(rng)
    with pytest.raises(TypeError, match="z has dtype float64"):
        ops.lstm2(tf.constant(z, tf.float64), w)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"lengths\[0\] is 2147483647"):
        ops.lstm2(z, w, lengths=tf.constant([2**32 + 1, 1, 1]))


def test_second_derivatives_are_refused(rng):
    z, w = map(tf.Variable, lstm_inputs(rng))
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = ops.lstm2(z, w)[0]
        d_w = inner.gradient(y, w)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        outer.gradient(d_w, z)


def test_a_graph_refuses_second_derivatives_when_it_runs(rng):
    z, w = map(tf.Variable, lstm_inputs(rng))

    @tf.function(autograph=False)
    def second():
        return tf.gradients(tf.gradients(ops.lstm2(z, w)[0], w), z)

    with pytest.raises(tf.errors.InvalidArgumentError, match="first derivatives only"):
        second()


@pytest.mark.parametrize("is_persistent", [False, True])
def test_nested_functions_under_tapes_that_could_differentiate_twice(rng, is_persistent):
    z, w = lstm_inputs(rng)
    inner = tf.function(lambda z: ops.lstm2(z, w)[0])
    outer, variable = tf.function(lambda z: 2 * inner(z)), tf.Variable(z)
    with (
        tf.GradientTape(watch_accessed_variables=not is_persistent),
        tf.GradientTape(is_persistent) as tape,
    ):
        y = outer(variable)
    close(tape.gradient(y, variable), nativeops.lstm2(z, w).backward(np.full(y.shape, 2)).d_z)


def test_sparse_labels_in_any_order():
    labels = tf.SparseTensor([[0, 1], [0, 0]], [2, 1], [1, 2])
    close(ops.ctc_loss(labels, 5 * np.eye(3)[[1, 2], None], None, [2], blank_index=0), [0.02677])


@pytest.mark.parametrize("is_shared", [False, True])
def test_final_weights_get_their_gradient(rng, is_shared):
    scores, targets, *_ = ctc_inputs(rng)
    hmm = nativeops.hmm_fsa(targets[: 1 if is_shared else 3], None, loop=0.3)
    arrays = hmm.edges, hmm.weights, hmm.start_end_states
    finals = rng.permutation(hmm.start_end_states[1, -1] + 1).astype(np.int32)
    costs, lengths, d_loss = normal(rng, len(finals)), [9, 0, 2], np.float32([1, -2, 0.5])
    costs[finals == 2] = np.inf

    def total(costs):
        fsa = nativeops.Fsa(*arrays, finals, costs)
        return nativeops.full_sum(scores, fsa, lengths, kind="logits").loss

    variable = tf.Variable(costs)
    with tf.GradientTape() as tape:
        fsa = ops.FsaTensors(*arrays, finals, variable)
        loss = ops.full_sum_loss(scores, fsa, lengths, kind="logits")
    assert loss.numpy().tolist() == total(costs).tolist()
    steps = 0.05 * np.eye(len(costs))
    expected = [(total(costs + step) - total(costs - step)) @ d_loss / 0.1 for step in steps]
    close(tape.gradient(loss, variable, tf.constant(d_loss)), expected, 1e-3)
    with pytest.raises(ValueError, match="final_weights needs a gradient"):
        nativeops.Fsa(*arrays, finals, variable)


VERSION_1 = """
import tensorflow.compat.v1 as tf, nativeops.tensorflow as ops
tf.disable_v2_behavior()
logits = tf.zeros([2, 1, 3])
loss = ops.ctc_loss([[0]], logits, [1], [2], blank_index=-1)
y = ops.lstm_lowmem(logits, tf.zeros([4, 4]), None)[0]
mean = ops.rnnt_loss(tf.zeros([1, 1, 1, 3]), tf.zeros([1, 0], tf.int32), [1], [0])
print(*tf.Session().run([loss[0], mean, tf.size(tf.gradients(y, logits)[0])]))
"""


def test_tensorflow_1_mode():
    close(list(map(float, python("-c", VERSION_1).stdout.split())), [np.log(3), np.log(3), 6])


def test_a_stored_saved_model():
    folder = ROOT / "tests/python/stored/73cc3aa"
    arrays, model = np.load(folder / "arrays.npz"), tf.saved_model.load(folder / "saved_model")
    with tf.GradientTape() as tape:
        loss = model.loss(arrays["x"])
    close(loss, arrays["saved_model_loss"])
    assert tape.gradient(loss, model.w["w_proj"]).numpy().all()


def test_a_cost_on_a_tape_is_not_copied_without_a_word():
    variable = tf.Variable(0.3)
    with tf.GradientTape():
        cost = tf.nn.softplus(variable)
        with pytest.raises(ValueError, match="loop needs a gradient"):
            nativeops.hmm_fsa([[1]], None, loop=cost)
        with pytest.raises(ValueError, match="weights needs a gradient"):
            nativeops.Fsa([[0], [1], [0], [0]], cost[None], [[0], [1]])
        for constant in (tf.constant(0.5), tf.stop_gradient(0 * cost + 0.5)):
            assert 0.5 in nativeops.hmm_fsa([[1]], None, loop=constant).weights
    assert cost.numpy() in nativeops.hmm_fsa([[1]], None, loop=cost).weights
