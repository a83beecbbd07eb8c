"""Pulumi's resource provider interface, answered by a Terraform provider."""

import base64
import functools
import json
import os
from importlib.metadata import version
from typing import NamedTuple

import grpc
from google.protobuf import empty_pb2, json_format, struct_pb2
from google.rpc import status_pb2
from pulumi.runtime.proto import plugin_pb2, provider_pb2_grpc
from pulumi.runtime.proto import provider_pb2 as pb

from ..addresses import is_loopback_url
from . import planning, protocol
from .terraform import BridgeError, checked
from .values import pack, to_pulumi, to_terraform, unpack

FORWARDED_ENV = (
    "AWS_ENDPOINT_URL",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)
NAME_PROPERTIES = {"aws_key_pair": "keyName", "aws_s3_bucket": "bucket"}


class State(NamedTuple):
    values: dict | None = None
    private: bytes = b""
    identity: bytes = b""

    @classmethod
    def of_reply(cls, reply):
        return cls(unpack(reply.state), reply.private, reply.identity)

    @classmethod
    def of_outputs(cls, kind, outputs, resource_id):
        outputs = plain(outputs)
        opaque = map(base64.b64decode, outputs["__meta"].split(","))
        return cls(to_terraform(kind, {**outputs, "id": resource_id}), *opaque)

    def outputs(self, kind):
        meta = b",".join(map(base64.b64encode, [self.private, self.identity])).decode()
        return struct({**to_pulumi(kind, self.values), "__meta": meta})


def plain(message):
    return json_format.MessageToDict(message)


def struct(values):
    return json_format.ParseDict(values, struct_pb2.Struct())


def reported(method):
    """Turn our errors into the message that Pulumi prints."""

    @functools.wraps(method)
    def wrapper(self, request, context):
        try:
            return method(self, request, context)
        except (BridgeError, LookupError, ValueError) as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))

    return wrapper


def name_property(name, kind):
    key = NAME_PROPERTIES.get(name, "name")
    fields = {pulumi: kind.fields[terraform] for terraform, pulumi in kind.pulumi_names.items()}
    return key if key in fields and fields[key].settable else None


class Provider(provider_pb2_grpc.ResourceProviderServicer):
    def __init__(self, providers, env):
        self._providers = providers
        self._env = {name: env[name] for name in FORWARDED_ENV if name in env}
        self._terraform = None
        self._calls = set()

    def cancel_calls(self):
        for call in list(self._calls):
            call.cancel()

    def _call(self, name, **fields):
        call = self._terraform.start(name, **fields)
        self._calls.add(call)
        try:
            return call.result()
        finally:
            self._calls.discard(call)

    def _resource(self, urn):
        return self._providers.catalogue.find(urn.split("::")[2].rpartition("$")[2])

    def GetPluginInfo(self, request, context):
        return plugin_pb2.PluginInfo(version=version("pulumi-aws"))

    def CheckConfig(self, request, context):
        return pb.CheckResponse(inputs=request.news)

    def DiffConfig(self, request, context):
        return pb.DiffResponse()

    def Cancel(self, request, context):
        self.cancel_calls()
        return empty_pb2.Empty()

    @reported
    def Configure(self, request, context):
        kind = self._providers.catalogue.provider
        settings = {"maxRetries": 2, "s3UsePathStyle": True}
        for key, value in plain(request.args).items():
            if key in kind.pulumi_names.values():
                nested = isinstance(value, str) and value.startswith(("{", "["))
                settings[key] = json.loads(value) if nested else value
        config = to_terraform(kind, settings)
        urls = [url for entry in config["endpoints"] for url in entry.values() if url]
        for url in [self._env.get("AWS_ENDPOINT_URL", ""), *urls]:
            if not is_loopback_url(url):
                raise BridgeError(f"the test plugin only talks to loopback, not to {url or 'AWS'}")
        self._terraform = self._providers.get(self._env, config)
        # Without acceptSecrets, Pulumi unwraps secret inputs and marks the matching outputs.
        return pb.ConfigureResponse(supportsPreview=True)

    @reported
    def Check(self, request, context):
        name, kind = self._resource(request.urn)
        inputs, olds = plain(request.news), plain(request.olds)
        key = name_property(name, kind)
        if key and key not in inputs and f"{key}Prefix" not in inputs:
            suffix = (request.randomSeed or os.urandom(4)).hex()[:7]
            fresh = f"{request.urn.rpartition('::')[2]}-{suffix}"
            inputs |= {key: olds[key] if olds.get("__defaults") else fresh, "__defaults": [key]}
        config = pack(to_terraform(kind, inputs))
        problems = protocol.errors(
            self._call("ValidateResourceTypeConfig", type=name, config=config)
        )
        failures = [pb.CheckFailure(reason=problem) for problem in problems]
        return pb.CheckResponse(inputs=struct(inputs), failures=failures)

    def _plan(self, name, kind, prior, inputs, ignored=()):
        if ignored:
            inputs = planning.ignoring(
                ignored, inputs, to_pulumi(kind, prior.values, secrets=False)
            )
        config = to_terraform(kind, inputs)
        reply = self._call(
            "PlanResourceChange",
            type=name,
            prior=pack(prior.values),
            proposed=pack(planning.proposed(kind, prior.values, config)),
            config=pack(config),
            private=prior.private,
            identity=prior.identity,
        )
        return config, State.of_reply(checked(reply)), reply.replace

    def _apply(self, name, prior, planned, config, operation, timeout):
        return self._call(
            "ApplyResourceChange",
            type=name,
            prior=pack(prior.values),
            planned=pack(planned.values),
            config=pack(config),
            private=planning.with_timeout(planned.private, operation, timeout),
            identity=planned.identity,
        )

    @reported
    def Diff(self, request, context):
        name, kind = self._resource(request.urn)
        prior, inputs = State.of_outputs(kind, request.olds, request.id), plain(request.news)
        _, planned, paths = self._plan(name, kind, prior, inputs, request.ignoreChanges)
        changed = planning.changed(kind, prior.values, planned.values)
        forcing = {
            path.steps[0].attribute
            for path in paths
            if planning.value_at(kind, prior.values, path.steps)
            != planning.value_at(kind, planned.values, path.steps)
        }
        replaces = [kind.pulumi_names[attribute] for attribute in changed if attribute in forcing]
        named_by_user = name_property(name, kind) in inputs and "__defaults" not in inputs
        return pb.DiffResponse(
            changes=pb.DiffResponse.DIFF_SOME if changed else pb.DiffResponse.DIFF_NONE,
            diffs=[kind.pulumi_names[attribute] for attribute in changed],
            replaces=replaces,
            deleteBeforeReplace=bool(replaces) and named_by_user,
        )

    @reported
    def Create(self, request, context):
        name, kind = self._resource(request.urn)
        config, planned, _ = self._plan(name, kind, State(), plain(request.properties))
        if request.preview:
            return pb.CreateResponse(properties=planned.outputs(kind))
        reply = self._apply(name, State(), planned, config, "create", request.timeout)
        state = settled(kind, reply, request.properties, context)
        return pb.CreateResponse(id=state.values["id"], properties=state.outputs(kind))

    @reported
    def Update(self, request, context):
        name, kind = self._resource(request.urn)
        prior = State.of_outputs(kind, request.olds, request.id)
        config, state, _ = self._plan(name, kind, prior, plain(request.news), request.ignoreChanges)
        if not request.preview:
            reply = self._apply(name, prior, state, config, "update", request.timeout)
            state = settled(kind, reply, request.news, context)
        return pb.UpdateResponse(properties=state.outputs(kind))

    @reported
    def Delete(self, request, context):
        name, kind = self._resource(request.urn)
        prior = State.of_outputs(kind, request.properties, request.id)
        gone = prior._replace(values=None)
        checked(self._apply(name, prior, gone, None, "delete", request.timeout))
        return empty_pb2.Empty()

    @reported
    def Read(self, request, context):
        name, kind = self._resource(request.urn)
        if "__meta" in request.properties:
            prior = State.of_outputs(kind, request.properties, request.id)
        else:
            imported = checked(self._call("ImportResourceState", type=name, id=request.id))
            prior = State.of_reply(imported.resources[0])
        reply = self._call(
            "ReadResource",
            type=name,
            state=pack(prior.values),
            private=prior.private,
            identity=prior.identity,
        )
        state = State.of_reply(checked(reply))
        if state.values is None:
            return pb.ReadResponse()
        before, after = (to_pulumi(kind, each.values, secrets=False) for each in (prior, state))
        inputs = planning.refreshed_inputs(plain(request.inputs), before, after)
        return pb.ReadResponse(id=request.id, properties=state.outputs(kind), inputs=struct(inputs))

    @reported
    def Invoke(self, request, context):
        name, kind = self._providers.catalogue.find(request.tok)
        config = pack(to_terraform(kind, plain(request.args)))
        checked(self._call("ValidateDataSourceConfig", type=name, config=config))
        reply = checked(self._call("ReadDataSource", type=name, config=config))
        return pb.InvokeResponse(**{"return": struct(to_pulumi(kind, unpack(reply.state)))})


def settled(kind, reply, inputs, context):
    """The state after an apply. A half-made resource is reported, so that destroy finds it."""
    state, problems = State.of_reply(reply), protocol.errors(reply)
    if problems and state.values and isinstance(state.values.get("id"), str):
        status = status_pb2.Status(
            code=grpc.StatusCode.UNKNOWN.value[0], message="\n".join(problems)
        )
        status.details.add().Pack(
            pb.ErrorResourceInitFailed(
                id=state.values["id"],
                properties=state.outputs(kind),
                reasons=problems,
                inputs=inputs,
            )
        )
        context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
    checked(reply)
    return state
