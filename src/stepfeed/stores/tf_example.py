"""Samples as tf.Example, without TensorFlow.

As in Minigo, an array is one string of raw bytes, and a number is a list of one.
"""

from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from stepfeed.stores.episode_columns import Columns, ColumnType, Schema, count_samples

# For a table that stepfeed did not begin. The shapes depend on the board, so these come flat.
MINIGO_SCHEMA = {"x": ColumnType("uint8", None), "pi": ColumnType("float32", None)}
LIST = ColumnType("list", None)  # in a schema: a feature that stays a list, even with one value
_NUMBERS: dict[str, Any] = {"float_list": np.float32, "int64_list": np.int64}


def encode_examples(columns: Columns) -> list[bytes]:
    rows = np.arange(count_samples(columns))
    examples = [_example_type()() for _ in rows]
    for name, column in columns.items():
        for example, value in zip(examples, column.take(rows), strict=True):
            feature = example.features.feature[name]
            if isinstance(value, np.floating):
                feature.float_list.value.append(float(value))
            elif isinstance(value, np.integer | np.bool_):
                feature.int64_list.value.append(int(value.astype(np.int64)))
            else:
                feature.bytes_list.value.append(
                    value.encode() if isinstance(value, str) else bytes(value)
                )
    return [example.SerializeToString(deterministic=True) for example in examples]


def decode_example(serialized: bytes, schema: Schema) -> dict[str, Any]:
    """Return the features of a tf.Example. Raises ValueError if it is none, or breaks `schema`."""
    features = _features(serialized)
    return {name: _decode_feature(features[name], schema.get(name)) for name in sorted(features)}


def list_features(serialized: bytes) -> list[str]:
    """Return the features that have not exactly one value. Raises ValueError if there is none."""
    if not (features := _features(serialized)):
        raise ValueError("it is not a tf.Example, or has no features")
    return sorted(name for name in features if len(_values(features[name])[1]) != 1)


def is_minigo_move(serialized: bytes) -> bool:
    """Minigo's `x` is whole planes of a board, and its `pi` a float for each point and a pass."""
    move = decode_example(serialized, {})
    x, pi = move.get("x"), move.get("pi")
    if not ("outcome" in move and isinstance(x, bytes) and isinstance(pi, bytes)):
        return False
    return len(pi) > 4 and len(pi) % 4 == 0 and len(x) % (len(pi) // 4 - 1) == 0


def _features(serialized: bytes) -> Any:
    try:
        example = _example_type().FromString(serialized)
    except DecodeError as error:
        raise ValueError("it is not a tf.Example") from error
    if example.feature_lists:
        raise ValueError("it is a tf.SequenceExample, and only tf.Example is read")
    return example.features.feature


def _values(feature: Any) -> tuple[str, Any]:
    which = feature.WhichOneof("kind") or "bytes_list"
    return which, getattr(feature, which).value


def _decode_feature(feature: Any, kind: ColumnType | None) -> Any:
    which, values = _values(feature)
    number = _NUMBERS.get(which)
    if len(values) != 1 or kind is LIST:
        return values[:] if number is None else np.array(values[:], number)
    value = values[0]
    if number is not None:
        is_narrowed = number is np.int64 and kind and kind.shape == ()
        return number(value).astype(kind.dtype) if kind and is_narrowed else number(value)
    if kind is None or kind.dtype == "bytes":
        return value
    if kind.dtype == "str":
        return value.decode()
    array = np.frombuffer(bytearray(value), kind.dtype)
    return array if kind.shape is None else array.reshape(kind.shape)


@cache
def _example_type() -> Any:
    """Build the message in a pool of its own, where it cannot clash with TensorFlow's."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    lists = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int64": field.TYPE_INT64}
    for number, (name, element) in enumerate(lists.items(), start=1):
        values = file.message_type.add(name=f"{name.title()}List")
        values.field.add(name="value", number=1, label=many, type=element)
        feature.field.add(
            name=f"{name}_list", number=number, label=one, type_name=values.name, oneof_index=0
        )

    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, label=one, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, label=one, type_name="Feature")
    features.field.add(name="feature", number=1, label=many, type_name=entry.name)
    example = file.message_type.add(name="Example")
    example.field.add(name="features", number=1, label=one, type_name="Features")
    # Only a SequenceExample has this, and would otherwise pass for an Example without it.
    example.field.add(name="feature_lists", number=2, label=one, type=field.TYPE_BYTES)

    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
