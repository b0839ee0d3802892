"""Each test checks one thing that jzch assumes of a library, and that the library does not promise.

CONTRIBUTING.md lists them, with the code to mend when one fails.
"""

import contextlib
import json
import re
import signal
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from support import ROOT

import jzch
from jzch._base import _mesh, _moves, _signals
from jzch._grad import _jaxprs
from jzch._grad._jaxprs import Effect
from jzch._in_place import _hlo
from jzch._ops._sparse_grad import merge_tokens
from jzch._storage._cache_mark import CacheMark, unmarked
from jzch.checkpoint import _places, _stored
from jzch.ffi import _library
from jzch.optim import _row_noise, _row_rank
from jzch.optim._replacement import Replacement

X = np.arange(3, dtype=np.float32)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def keras():
    return pytest.importorskip("keras", exc_type=ImportError)


@pytest.fixture(params=[None, "jax_remat3", "jax_scan3"])
def mode(request):
    """Runs a test as JAX is, and with each flag that changes its primitives."""
    with contextlib.ExitStack() as undo:
        if flag := request.param:
            undo.callback(jax.config.update, flag, getattr(jax.config, flag))
            jax.config.update(flag, True)
        yield


def equations(function, *args):
    return _jaxprs.opened(jax.make_jaxpr(function)(*args))[0].eqns


def equation(effect, function, *args):
    (found,) = [each for each in equations(function, *args) if _jaxprs.effect_of(each) is effect]
    return found


def test_contributing_lists_each_test():
    listed = re.findall(r"`(test_\w+)` \|$", (ROOT / "CONTRIBUTING.md").read_text(), re.MULTILINE)
    tests = {name for name in globals() if name.startswith("test_")}
    assert sorted(listed) == sorted(tests - {"test_contributing_lists_each_test"})


def test_jax_primitive_names(mode):
    def swap(x):
        return jax.ref.swap(jax.new_ref(x), ..., x)

    enclosing = {
        Effect.CALL: jax.jit(jnp.sin),
        Effect.REMAT: jax.checkpoint(jnp.sin),
        Effect.SCAN: lambda x: jax.lax.scan(lambda carry, each: (carry, each * each), 0.0, x),
        Effect.COND: lambda x: jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
        Effect.STOP: jax.lax.stop_gradient,
        Effect.SWAP: swap,
    }
    for effect, function in enclosing.items():
        assert effect in map(_jaxprs.effect_of, equations(function, X))

    identities = [
        jnp.copy,
        jax.device_put,
        jax.lax.optimization_barrier,
        lambda x: checkpoint_name(x, "x"),
        lambda x: jax.ref.get(jax.new_ref(x)),
        lambda x: jax.lax.with_sharding_constraint(
            x, NamedSharding(Mesh(jax.devices()[:1], "d"), jax.P())
        ),
    ]
    for function in identities:
        assert {*map(_jaxprs.effect_of, equations(function, X))} == {Effect.IDENTITY}

    custom = jax.custom_jvp(jnp.sin)
    custom.defjvps(lambda tangent, *_: tangent)
    assert [*map(_jaxprs.name_of, equations(custom, X))] == ["custom_jvp_call"]


def test_jax_equation_parameters(mode):
    def scanned(x):
        return jax.lax.scan(lambda c, each: (c + each * x[0], c), x[1], x, reverse=True, unroll=2)

    eqn = equation(Effect.SCAN, scanned, X)
    scan = _jaxprs.scan_of(eqn)
    assert scan.options == {"length": 3, "reverse": True, "unroll": 2}
    assert len(scan.carried) == (_jaxprs.name_of(eqn) == "scan")  # Scan3 carries in references.
    assert [eqn.invars[n].aval.shape for n in scan.scanned] == [(3,)]
    assert scan.stacked(jax.typeof(X)).shape == (3, 3)

    eqn = equation(Effect.REMAT, jax.checkpoint(jnp.sin, prevent_cse=False), X)
    assert len(_jaxprs.bodies(eqn)) == 1
    assert jax.eval_shape(_jaxprs.rematted(jnp.sin, eqn, ()), X).shape == (3,)

    eqn = equation(Effect.COND, lambda i: jax.lax.switch(i, [jax.lax.sin, jax.lax.cos], X), 1)
    assert [_jaxprs.name_of(body.eqns[0]) for body in _jaxprs.bodies(eqn)] == ["sin", "cos"]

    (eqn,) = equations(jax.named_scope("scope")(jax.lax.neg), X)
    (again,) = equations(lambda x: _jaxprs.bind(eqn, [x]), X)
    assert (again.primitive, str(again.source_info.name_stack)) == (eqn.primitive, "scope")


def test_jax_primitives_of_noise_and_shapes():
    key = jax.random.key(0)
    for draw in (jax.random.normal, lambda key: jax.random.gamma(key, 1.0)):
        assert _row_noise.draws(jax.make_jaxpr(draw)(key))
    assert not _row_noise.draws(jax.make_jaxpr(jax.random.split)(key))
    reshapes = equations(lambda x: x[None].T.squeeze().reshape(1, 3), X)
    assert {*map(_jaxprs.name_of, reshapes)} <= _row_rank._RESHAPES
    assert [each.params["name"] for each in equations(jnp.linalg.norm, X)] == ["norm"]


def test_jax_rules_of_a_new_primitive():
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def lower(context, x):
        assert list(context.platforms or context.module_context.platforms)
        context = context.replace(avals_in=context.avals_in)
        return mlir.lower_fun(jnp.negative, multiple_results=False)(context, x)

    negate = Primitive("negate")
    negate.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(negate, lower, None)
    ad.primitive_jvps[negate] = lambda xs, ts: (negate.bind(*xs), negate.bind(*ts))
    batching.primitive_batchers[negate] = lambda xs, axes: (
        negate.bind(batching.bdim_at_front(*xs, *axes, 3)),
        0,
    )
    found = jax.jit(jax.vmap(lambda x: jax.jvp(negate.bind, (x,), (x,))))(X)
    np.testing.assert_array_equal(found, [-X, -X])


def test_jax_core_and_abstract_values():
    def inside(x):
        assert isinstance(x, jax.core.Tracer)
        assert weakref.ref(x)() is x
        aval = jax.typeof(x)
        assert _mesh.varying(x) == _mesh.varying(_jaxprs.zeros(aval)) == {"d"}
        assert not _mesh.unvarying(aval).manual_axis_type.varying
        assert aval.update(memory_space=_moves.HOST).memory_space == _moves.HOST
        return x

    mesh, split = Mesh(jax.devices()[:1], "d"), jax.P("d")
    jax.eval_shape(jax.shard_map(inside, mesh=mesh, in_specs=split, out_specs=split), X)
    jaxpr, constants = _jaxprs.opened(jax.make_jaxpr(lambda x: x + X)(X))
    np.testing.assert_array_equal(jax.core.eval_jaxpr(jaxpr, constants, X), [X + X])
    (size,) = jax.export.symbolic_shape("n")
    assert jax.core.max_dim(size, 1) == size


def test_jax_key_type_of_a_token(tmp_path):
    token = merge_tokens([])
    with pytest.raises(TypeError, match=r"part of a jzch\.SparseGrad"):
        token * 2
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"token": token})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved")["token"]
    assert jax.random.key_data(restored).shape == (2,)


def test_jax_and_flax_print_our_classes():
    with pytest.raises(ValueError, match=r"Use ==, jzch\.isin"):
        jax.tree.map(lambda *_: None, jzch.ids([1]), (X, X, X))
    with pytest.raises(TypeError, match="a tier's cache"):
        serialization.to_bytes({"sketch": CacheMark(X)})


def test_jax_experimental_modules():
    from jax.experimental import multihost_utils

    assert multihost_utils.process_allgather(X).shape == (1, 3)
    for memory in (_moves.HOST, jax.memory.Space.Device):
        traced = jax.make_jaxpr(_moves.on_host(jnp.sin, memory))(X)
        assert "device_host" in str(traced)
        assert traced.out_avals[0].memory_space == memory


def test_jax_default_device_has_a_value():
    with jax.default_device(device := jax.devices()[-1]):
        assert jax.default_device.value == device


def test_jaxlib_header_has_the_ffi_version():
    assert _library._ffi_version() is not None


def test_xla_program_text():
    def step(unused, rows, at):
        return jax.lax.fori_loop(0, at, lambda i, rows: rows.at[i].set(i), rows)

    lowered = jax.jit(step, donate_argnums=1).lower(X, np.zeros((5, 2), np.int32), 3)
    compiled = lowered.compile()
    assert [each.donated for each in lowered.args_info[0]] == [False, True, False]
    assert [each is None for each in compiled.input_shardings[0]] == [True, False, False]
    module = _hlo.parse(compiled.as_text())
    assert module.aliases == {0: 0}
    entry = module.computations[module.entry].instructions.values()
    parameters = {op.arguments: op.shapes for op in entry if op.opcode == "parameter"}
    assert parameters == {"0": (("s32", (5, 2)),), "1": (("s32", ()),)}
    every = [op for each in module.computations.values() for op in each.instructions.values()]
    assert {"while", "get-tuple-element", "dynamic-update-slice"} <= {op.opcode for op in every}
    (loop,) = [op for op in every if op.opcode == "while"]
    assert len({*loop.callees("condition", "body")} & module.computations.keys()) == 2


def test_optax_adds_an_update_to_its_parameter():
    old, new = jnp.zeros(3), jnp.ones(3)
    np.testing.assert_array_equal(optax.apply_updates(old, Replacement(old, new)), new)


def test_optax_states_and_modules():
    state = optax.inject_hyperparams(optax.sgd)(0.1).init(X)
    paths = [keys for keys, _ in jax.tree.leaves_with_path(state)]
    assert any(jax.tree_util.GetAttrKey("hyperparams") in keys for keys in paths)
    plateau = optax.contrib.reduce_on_plateau().init(X)
    assert isinstance(plateau, optax.contrib.ReduceLROnPlateauState)
    assert optax.lion.__module__.startswith("optax.")


def test_nnx_attributes_of_its_own(nnx):
    for module in (nnx.Module(), nnx.List(), nnx.Dict()):
        assert all(key.startswith("_pytree__") or key == "_length" for key in vars(module))
    assert nnx.Param(X).hijax is False


def test_nnx_hooks(nnx):
    import treescope

    written = []

    class Watched(nnx.Param):
        def set_value(self, value, **options):
            written.append(value)
            super().set_value(value, **options)

    class Model(nnx.Module):
        def __init__(self):
            self.weights = Watched(jnp.ones(3))

        def __nnx_repr__(self):
            yield nnx.reprlib.Object(type="", start="summary", end="")

        def __treescope_repr__(self, path, subtree_renderer):
            return treescope.rendering_parts.build_one_line_tree_node("summary", path)

    model = Model()
    assert repr(model) == treescope.render_to_text(model) == "summary"
    nnx.EMA(model, 0.5).update(model)
    assert written
    assert unmarked(nnx.to_pure_dict(nnx.state(nnx.Dict(a=nnx.data(CacheMark(X))))))["a"] is X


def test_orbax_files(tmp_path):
    folder, tree = tmp_path / "saved", {"a": [jnp.asarray(X), X], "b": 3}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree, custom_metadata={"note": 1})
    assert all(_places._is_own(child.name) for child in folder.iterdir())
    step = json.loads((folder / _places.STEP_METADATA).read_text())
    assert step["commit_timestamp_nsecs"]
    assert step["custom_metadata"] == {"note": 1}
    assert step["item_handlers"] == ocp.StandardCheckpointHandler.typestr()
    assert "custom_metadata" in json.loads((folder / _places.METADATA).read_text())
    arrays = _stored.Opened(_places.items_in(folder)).arrays
    read = {at: array.read().tolist() for at, array in arrays.items()}
    assert read == {("a", "0"): [0, 1, 2], ("a", "1"): [0, 1, 2], ("b",): 3}
    assert ocp.utils.TMP_DIR_SUFFIX == ".orbax-checkpoint-tmp"


def test_orbax_refuses_and_prints_an_unknown_key(tmp_path):
    with (
        ocp.PyTreeCheckpointer() as checkpointer,
        pytest.raises(ValueError, match="only the cache of a tier's store"),
    ):
        checkpointer.save(tmp_path / "saved", {"sketch": CacheMark(X)})


def test_orbax_future_waits_for_the_folder(tmp_path):
    seen = []

    async def nothing():
        pass

    class Handler(ocp.PyTreeCheckpointHandler):
        async def async_save(self, directory, *args, **kwargs):
            ocp.future.CommitFutureAwaitingContractedSignals(nothing()).result()
            seen.append(directory.exists())
            return await super().async_save(directory, *args, **kwargs)

    with ocp.AsyncCheckpointer(Handler()) as checkpointer:
        checkpointer.save(tmp_path / "saved", {"a": X})
    assert seen == [True]


def test_orbax_v1_options_have_the_metadata_store():
    store = ocp.v1.options.ArrayOptions.Saving().array_metadata_store
    standard = ocp.type_handlers.get_type_handler(jax.Array)._array_metadata_store
    assert store is not None
    assert type(store) is type(standard)


def test_python_restores_handlers_without_running_python_code(request):
    # A shell starts a background job with SIGINT ignored, and an ignored signal is not deferred.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    deferral, before, calls = _signals.Deferral(""), signal.getsignal(signal.SIGINT), []
    deferral.start()
    assert signal.getsignal(signal.SIGINT) is not before
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        _ = [*deferral.release]
    finally:
        sys.setprofile(None)
    assert (calls, signal.getsignal(signal.SIGINT)) == ([], before)


def test_keras_scopes(keras):
    def enclosed():
        with keras.SymbolicScope() as symbolic, keras.StatelessScope() as stateless:
            return symbolic.original_scope is not None, stateless.original_scope is not None

    seen = [enclosed()]
    layer = keras.layers.Lambda(lambda x: (seen.append(enclosed()), x)[1])
    keras.Operation.compute_output_spec(layer, keras.Input(()))
    assert seen == [(False, False), (True, True)]


def test_keras_layers_and_variables(keras):
    class Child(keras.Layer):
        variables = weights = property(lambda _: [extra])

        def call(self, x):
            seen.append(x)

    extra, seen, parent = keras.Variable(1.0, trainable=False), [], keras.Layer()
    parent.child = child = Child()
    child._convert_input_args, child._allow_non_tensor_positional_args = False, True
    child(X)
    assert seen[0] is X
    assert parent.non_trainable_variables[0] is parent.weights[0] is extra
    extra._value = None  # As the trainer does.
    with pytest.raises(TypeError):
        _ = extra.value


def test_keras_kinds_of_model(keras):
    class Graph(keras.Model):
        pass

    class Shapeless(keras.Layer):
        def compute_output_spec(self, x):
            raise NotImplementedError

        def call(self, x):
            return x

    x = keras.Input(())
    assert type(Graph(x, x)).__bases__ == (type(keras.Model(x, x)),)
    assert keras.Sequential([Shapeless()])(X.astype(np.uint32)).dtype == np.uint32


def test_keras_jax_trainer(keras):
    def step(state, batches):
        x, y = next(batches)[:2]
        seen.append([[value.shape for value in values] for values in state])
        losses = model.compute_loss_and_updates(*state[:2], state[3], x, y, None, True, state[2])
        seen.append((float(losses[0]), len(losses[1])))
        return {}, state

    class Swap(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            model.train_function = step

        def on_train_batch_end(self, batch, logs=None):
            seen.append([name.removesuffix("_variables") for name in model._jax_state])

    seen, model = [], keras.Sequential([keras.layers.Dense(1, None, False, "zeros")])
    model.compile("sgd", "mse")
    model.fit(X[:, None], np.full(3, 2.0), callbacks=[Swap()], verbose=0)
    names = ["trainable", "non_trainable", "optimizer", "metrics"]
    assert seen == [[[(1, 1)], [], [(), ()], [(), ()]], (4.0, 4), names]
    assert model._loss_tracker.name == "loss"


def test_pandas_gives_columns_without_series():
    frame = pytest.importorskip("pandas").DataFrame({"a": X, "b": -X})
    np.testing.assert_array_equal(list(frame._iter_column_arrays()), [X, -X])
