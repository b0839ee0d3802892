"""Each habit of JAX, optax and Flax gives a dense embedding's answer, or a helpful error.

An error is helpful if it names the way out, or if docs/troubleshooting.md has its words.
"""

import contextlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ROOT
from support.habits import GROUPS, HABITS, OPTAX, Refused
from support.marks import slow_except
from support.twins import Dense, Sparse

import jzch
from jzch._backend import use

P = jax.P


QUICK = [name for name in HABITS if name.startswith(("ids", "table"))]
TROUBLESHOOTING = (ROOT / "docs/troubleshooting.md").read_text()


@pytest.fixture(scope="module")
def sparse():
    return Sparse()


def assert_close(actual, expected, name=""):
    assert expected
    for ours, theirs in zip(actual, expected, strict=True):
        bound = 1e-5 * np.abs(theirs).max(initial=0)
        np.testing.assert_allclose(ours, theirs, 0, bound, False, name, strict=True)


def check(entry, sparse, wrap=lambda habit: habit):
    habit = entry.habit if isinstance(entry, Refused) else entry
    expected = Dense().seen(wrap(lambda: habit(Dense()))())
    if not isinstance(entry, Refused):
        assert_close(sparse.seen(wrap(lambda: habit(sparse))()), expected)
        return
    with pytest.raises(Exception) as caught:  # noqa: PT011 (The words are checked below.)
        sparse.seen(wrap(lambda: habit(sparse))())
    words = (wrap is jax.jit and entry.traced_words) or entry.words
    assert words in str(caught.value)
    ours = caught.traceback[-1].path.is_relative_to(Path(jzch.__file__).parent)
    assert ours or "jzch" in str(caught.value) or words in TROUBLESHOOTING


@pytest.mark.versions
@pytest.mark.parametrize("name", slow_except(QUICK, HABITS))
def test_a_habit_gives_the_dense_answer_or_a_helpful_error(name, sparse):
    check(HABITS[name], sparse)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTAX)
def test_optax_in_jit(name, sparse):
    check(OPTAX[name], sparse, jax.jit)


@contextlib.contextmanager
def configured(*modes):
    with contextlib.ExitStack() as undo:
        for name, value in (setting for mode in modes for setting in MODES[mode].items()):
            undo.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        yield


MODES = {
    "remat3": {"jax_remat3": True},
    "scan3": {"jax_scan3": True},
    "strict": {"jax_numpy_dtype_promotion": "strict", "jax_numpy_rank_promotion": "raise"},
}


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("group", ["ids", "bags", "gradient", "transform", "optax", "flax"])
@pytest.mark.parametrize("mode", MODES)
def test_what_a_dense_embedding_does_in_a_mode_of_jax_a_table_does(group, mode, sparse):
    """In its newest modes JAX itself may fail, or be wrong."""
    habits = {name: each for name, each in GROUPS[group].items() if not isinstance(each, Refused)}
    habits.pop("inject_hyperparams", None)  # It promotes the dtypes of all of `params`.
    compared = 0
    for name, habit in habits.items():
        expected = Dense().seen(habit(Dense()))
        with configured(mode):
            try:
                assert_close(Dense().seen(habit(Dense())), expected, name)
            except Exception:
                continue
            assert_close(sparse.seen(habit(sparse)), expected, name)
            compared += 1
    assert compared > len(habits) / 2


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("backend", ["native", "jax"])
def test_the_modes_of_jax_change_no_table(backend):
    def life(tx, **options):
        table = jzch.Table.create(32, 4, jnp.bfloat16, admission=jzch.admit.after(2), **options)
        state, rng = tx.init(table), np.random.default_rng(0)

        @jax.jit
        def step(table, state, bags):
            loss = jzch.value_and_grad(lambda t: jzch.lookup(t, bags, combiner="mean").sum())
            updates, state = tx.update(loss(table)[1], state, table)
            return optax.apply_updates(table, updates), state

        for _ in range(8):
            table, state = step(table, state, jzch.bags(rng.integers(0, 150, 64), [8] * 8))
        assert jzch.stats(table).evicted
        pruned = jzch.prune(jzch.remove(table, jzch.ids([3])), idle=1)
        assert 0 < jzch.stats(pruned).size < jzch.stats(table).size
        return jzch.items(jzch.resize(pruned, 128)[0])

    def lives():
        jax.clear_caches()
        if backend == "jax":  # The exchange on a mesh is the same for both.
            return life(jzch.optim.per_row(optax.lion(0.1)), eviction=jzch.evict.lfu())
        guarded = optax.chain(jzch.optim.clip_by_global_norm(1.0), jzch.optim.adam(0.1))
        with jax.set_mesh(mesh := jax.make_mesh((2,), ("d",))):
            rows = jax.NamedSharding(mesh, P("d"))
            return life(jzch.optim.skip_nonfinite(guarded), sharding=rows)

    with use(backend):
        expected = lives()
        with configured(*MODES):
            np.testing.assert_equal(lives(), expected)
