"""Every constant and struct that Python and C++ both state is the same in both.

Each test writes what Python has as `static_assert`s, and gives them to the compiler.
"""

import ctypes
import enum
import itertools
import os
import shlex
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT

from jzch._base import _format
from jzch._base._clock import Time
from jzch._base._contract import Coding, Control, Descriptor, Policies, Write
from jzch._base._rules import RULES
from jzch.ffi import _fetch, _kernels, _record_index
from jzch.tiers import _transfer

WORDS = {
    "FORMAT": "kFormat",
    "SLOT_WORDS": "sizeof(Slot) / 4",
    "BUCKET_WORDS": "sizeof(Bucket) / 4",
    "BUCKET_ENTRIES": "kBucketSize",
    "MAX_SIGHTINGS": "kMaxSightings",
    "HEAD_WORDS": "sizeof(Head) / 4",
    "SKETCH_WORDS": "sizeof(SketchLine) / 4",
    "LAYOUT_WORDS": "sizeof(TableLayout) / 4",
    "SETTING_WORDS": "sizeof(Control::settings) / 4",
    "LINK_WORDS": "sizeof(Link) / 4",
    "FROZEN_BUCKET_WORDS": "sizeof(FrozenBucket) / 4",
    "SCORE_BYTES": "4 * kRecordScores",
    "MAGIC": "kMagic",
    "GOLDEN": "kGolden",
    "HELD": "kHeld",
    "FRESH": "kFresh",
    "TOUCH_MASK": "kTouchMask",
    "ONE_TOUCH": "kOneTouch",
    "UNKNOWN_COUNT": "kUnknownCount",
    "LARGE_COUNT": "kLargeCount",
    "LARGE_STEP": "kLargeStep",
    "MAX_CREDIT": "kMaxCredit",
    "SAME_CLOCK": "kSameClock",
    "UNFETCHED_ID": "kUnfetchedId",
    "MAX_TIME": "decltype(Head::clock){~0U}",
    "CHUNK": "kChunk",
    "PINNED": "kPinned",
    "MAX_STATE_WORDS": "kMaxStateWidth",
    "MAX_RULES": "kMaxRules",
    "MAX_FEATURES": "kMaxWidth",
    "MAX_ROWS_ON_DEVICE": "kMaxCount",
    "MAX_BATCH": "kMaxCount",
}
STRUCTS = {"Slot": "Slot", "Head": "Head", "Layout": "TableLayout", "Link": "Link"}
STRUCTS["FrozenLayout"] = "FrozenLayout"
ENUMS = {
    "Operation": "Operation::k",
    "Form": "Form::k",
    "Combiner": "Combiner::k",
    "Fault": "Fault::k",
    "Removal": "Removal::k",
    "Phase": "Phase::k",
    "Policy": "Policy::k",
    "AdmissionKind": "AdmissionKind::kAdmit",
    "Storage": "Storage::k",
    "Distribution": "InitKind::kInit",
}
RENAMED = {"Phase::kAll": "kAllPhases"}
LISTS = """
template <class... All> constexpr int Count(RuleList<All...>) { return sizeof...(All); }
template <class One, class... All>
constexpr bool Has(RuleList<All...>) { return (std::is_same_v<One, All> || ...); }
"""


def camel(name):
    return name.title().replace("_", "")


def complaints(sources, claims, helpers=""):
    lines = [f"#include <{name}>" for name in (*sources.split(), "cstddef", "type_traits")]
    lines += [
        "namespace jzch {",
        helpers,
        *(f'static_assert({each}, "{each}");' for each in claims),
        "}",
    ]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, "-std=c++17", "-fsyntax-only", f"-I{ROOT / 'csrc'}", "-x", "c++", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    return done.stderr if done.returncode else None


def struct_claims(name, offsets, size):
    yield f"sizeof({name}) == {size}"
    yield from (f"offsetof({name}, {field}) == {offset}" for field, offset in offsets.items())


def ctypes_claims(name, struct):
    offsets = {field: getattr(struct, field).offset for field, _ in struct._fields_}
    return struct_claims(name, offsets, ctypes.sizeof(struct))


def test_a_false_claim_is_noticed():
    assert "kFormat == 0" in complaints("common/layout.h", ["kFormat == 0"])


def test_all_of_the_format_is_listed_here():
    numbers = {k for k, v in vars(_format).items() if isinstance(v, int | np.integer)}
    assert numbers == {*WORDS, "_FIRST_COUNTER", "UNCOUNTED", "ONLY_WAITED"}  # Not in C++.
    assert {k for k, v in vars(_format).items() if isinstance(v, enum.EnumType)} == {
        *STRUCTS,
        *ENUMS,
    }


def test_the_format():
    claims = [f"{cpp} == {getattr(_format, name)}" for name, cpp in WORDS.items()]
    for name, struct in STRUCTS.items():
        words = getattr(_format, name)
        claims += [f"offsetof({struct}, {w.name.lower()}) == {4 * w}" for w in words]
    for name, prefix in ENUMS.items():
        for key, value in getattr(_format, name).__members__.items():
            claims.append(
                f"int({RENAMED.get(prefix + camel(key), prefix + camel(key))}) == {value:d}"
            )
    for i, name in enumerate(_format.COUNTERS):
        claims.append(f"offsetof(Head, {name}) == {4 * _format.COUNTER_WORDS.start + 8 * i}")
    claims += [f"offsetof(Policies, {name}) == {4 * i}" for i, name in enumerate(Policies._fields)]
    offsets = {name: 4 * i for i, name in enumerate(Descriptor._fields)}
    claims += struct_claims("Feature", offsets, 4 * len(offsets))
    for storage, width in itertools.product(_format.Storage, (1, 8, 9)):
        words = Coding(storage, width, False).words
        claims.append(f"RecordWords(Storage({storage:d}), {width}) == {words}")
    assert complaints("common/bookkeeping.h common/frozen.h common/features.h", claims) is None


def test_the_settings_of_a_write():
    given = {"phases": 11, "step": 13, "removal": 14, "table_index": 17, "rate": 15.0}
    control = Control(**given, now=Time(12), refusal=1, settings={"eps": jnp.float32(16)})
    packed = _kernels._packed(Write(None, None, control, rule=RULES[1]))
    words, floats = packed.tolist(), packed.view(jnp.float32).tolist()
    places = given | {"fault": 1, "now": 12, "settings": 16.0}
    offsets = {
        k: 4 * (floats if isinstance(v, float) else words).index(v) for k, v in places.items()
    }
    assert complaints("common/calls.h", struct_claims("Control", offsets, packed.nbytes)) is None


def test_the_rules():
    types = [camel(rule.name) for rule in RULES.values()]
    claims = [f"Count(Rules{{}}) == {len(RULES)}", *(f"Has<{name}>(Rules{{}})" for name in types)]
    for rule, name in zip(RULES.values(), types, strict=True):
        claims += [
            f"{name}::kNumber == {rule.number}",
            f"{name}::kVectors == {rule.vectors} && {name}::kScalars == {len(rule.scalars)}",
            f"sizeof({name}::Settings) == {4 * len(rule.settings) or 1}",
        ]
        for i, (key, kind) in enumerate(rule.settings.items()):
            field = f"decltype({name}::Settings::{key})"
            claims.append(f"offsetof({name}::Settings, {key}) == {4 * i}")
            if isinstance(kind, tuple):
                claims += [f"int({field}::k{camel(each)}) == {n}" for n, each in enumerate(kind)]
            else:
                claims.append(
                    f"std::is_same_v<{field}, {'float' if kind is float else 'uint32_t'}>"
                )
    assert complaints("common/rules.h", claims, LISTS) is None


@pytest.mark.parametrize("name", ["Space", "Keys", "Change"])
def test_the_structs_of_the_host_store(name):
    claims = [*ctypes_claims(f"host::{name}", getattr(_record_index, f"_{name}"))]
    claims.append(f"host::kKeyBytes == {_record_index._KEY_BYTES}")
    assert complaints("host/records.cc", claims) is None


def test_the_structs_of_a_fetch():
    miss = {name: offset for name, (_, offset) in _fetch._MISS.fields.items()}
    claims = [*struct_claims("::Miss", miss, _fetch._MISS.itemsize)]
    claims += [*ctypes_claims("::Tally", _fetch._Tally), f"kScoreBytes == {_format.SCORE_BYTES}"]
    columns = {
        "kLeavingId": "_LOW",
        "kLeaves": "_LEAVES",
        "kTableIndex": "_TABLE_INDEX",
        "kSlot": "_SLOT",
    }
    claims += [f"{cpp} == {getattr(_transfer, name)}" for cpp, name in columns.items()]
    assert complaints("host/fetch.cc", claims) is None
