"""Creates protobuf message classes for small third-party formats, without running protoc."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def create_message_class(name: str, messages: Mapping[str, Mapping[str, tuple[int, str]]]) -> Any:
    """Returns the class of one message. Its fields exist only at run time.

    Args:
        name: The key of the message in `messages`.
        messages: For each message, the number and the type of each field, such as
            `(1, 'repeated int32')`. A type is a protobuf scalar type or a key of `messages`.
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, declaration) in fields.items():
            type_name = declaration.removeprefix("repeated ")
            label = _Field.LABEL_OPTIONAL if type_name == declaration else _Field.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if type_name in messages:
                field.type = _Field.TYPE_MESSAGE
                field.type_name = type_name
            else:
                field.type = getattr(_Field, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
