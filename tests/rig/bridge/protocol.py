"""The messages of Terraform's plugin protocol 5 that the bridge uses.

They are built at import, so installing needs no protoc. Only field numbers go over the wire.
"""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# "number name type", where a star means repeated. Identities are opaque to us, hence bytes.
MESSAGES = {
    "Empty": "",
    "Value": "1 msgpack bytes",
    "Step": "1 attribute string, 2 key string, 3 index int64",
    "Path": "1 steps *Step",
    "Diagnostic": "1 severity int64, 2 summary string, 3 detail string, 4 path Path",
    "Diagnostics": "1 diagnostics *Diagnostic",
    "Attribute": "1 name string, 2 type bytes, 4 required bool, 5 optional bool, "
    "6 computed bool, 7 sensitive bool",
    "NestedBlock": "1 name string, 2 block Block, 3 nesting int64, 5 max_items int64",
    "Block": "2 attributes *Attribute, 3 blocks *NestedBlock",
    "Schema": "2 block Block",
    "NamedSchema": "1 name string, 2 schema Schema",
    "Schemas": "1 provider Schema, 2 resources *NamedSchema, 3 data_sources *NamedSchema, "
    "4 diagnostics *Diagnostic",
    "Configure": "1 version string, 2 config Value",
    "Config": "1 type string, 2 config Value",
    "Plan": "1 type string, 2 prior Value, 3 proposed Value, 4 config Value, 5 private bytes, "
    "8 identity bytes",
    "Planned": "1 state Value, 2 replace *Path, 3 private bytes, 4 diagnostics *Diagnostic, "
    "7 identity bytes",
    "Apply": "1 type string, 2 prior Value, 3 planned Value, 4 config Value, 5 private bytes, "
    "7 identity bytes",
    "Applied": "1 state Value, 2 private bytes, 3 diagnostics *Diagnostic, 5 identity bytes",
    "Read": "1 type string, 2 state Value, 3 private bytes, 6 identity bytes",
    "State": "1 state Value, 2 diagnostics *Diagnostic, 3 private bytes, 5 identity bytes",
    "Import": "1 type string, 2 id string",
    "ImportedResource": "2 state Value, 3 private bytes, 4 identity bytes",
    "Imported": "1 resources *ImportedResource, 2 diagnostics *Diagnostic",
}

CALLS = {
    "GetSchema": ("Empty", "Schemas"),
    "Configure": ("Configure", "Diagnostics"),
    "ValidateResourceTypeConfig": ("Config", "Diagnostics"),
    "ValidateDataSourceConfig": ("Config", "Diagnostics"),
    "PlanResourceChange": ("Plan", "Planned"),
    "ApplyResourceChange": ("Apply", "Applied"),
    "ReadResource": ("Read", "State"),
    "ReadDataSource": ("Config", "State"),
    "ImportResourceState": ("Import", "Imported"),
}
SEVERITY_ERROR = 1


def _build_pool():
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tf.proto", package="tf", syntax="proto3")
    for name, fields in MESSAGES.items():
        proto = file.message_type.add(name=name)
        for number, field_name, kind in (text.split() for text in fields.split(",") if text):
            field = proto.field.add(name=field_name, number=int(number))
            field.label = field_proto.LABEL_REPEATED if "*" in kind else field_proto.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in MESSAGES:
                field.type, field.type_name = field_proto.TYPE_MESSAGE, f".tf.{kind}"
            else:
                field.type = getattr(field_proto, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_pool()


def message(name):
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tf.{name}"))


def errors(reply):
    """A reply's error diagnostics, as text."""
    found = []
    for item in reply.diagnostics:
        if item.severity == SEVERITY_ERROR:
            where = ".".join(
                step.attribute or step.key or str(step.index) for step in item.path.steps
            )
            found.append(": ".join(filter(None, [where, item.summary, item.detail])))
    return found
