"""The config that an importer builds, and the rules that all importers share."""

import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from infra.model import values as v
from infra.model.config import Disk
from infra.model.errors import BadInput
from infra.model.schema import AnyCase
from runner.formats.fields import DocumentReader, Field

_SECRET_WORD = (
    r"(?:secret|token(?!iz)|passw(?:or)?d|passphrase|credential|(?<![a-z])(?:pass|pat|auth)(?![a-z])"
    r"|(?:api|access|private|license|session)[-_]?key|_key(?![\w-]))"
)
_SECRET_NAME = re.compile(_SECRET_WORD, re.IGNORECASE)
# A value that is only `$NAME` or `$(command)` holds nothing itself.
_LITERAL = r"""["']?(?![$`"'|;&])\S"""
_SECRET_TEXT = re.compile(
    "|".join(
        (
            rf"""{_SECRET_WORD}[\w.-]{{0,40}}["']?\s?(?:=(?!=)|:)\s?{_LITERAL}""",
            rf"(?:(?:--|\bset\s+)[\w.-]{{0,40}}{_SECRET_WORD}|--key\b)[\w.]{{0,40}}"
            rf"[ =]+(?!-){_LITERAL}",
            rf"\blogin\b[^;&|\n]{{0,200}}\s-[pt]\s*{_LITERAL}",
            rf"\b(?:wandb\s+login(?:\s+--\w+)*|sshpass\s+-p|bearer|password)\s+(?!-){_LITERAL}",
            rf"\b(?:echo|printf)\s+{_LITERAL}[^|\n]{{0,500}}\|[^|\n]{{0,200}}(?:login|chpasswd)",
            rf"\bcurl\b[^;&|\n]{{0,200}}\s(?:-u|--user)[ =]?[^\s:]{{1,100}}:{_LITERAL}",
            r"://[^/\s:@]{0,200}:(?!\$)[^/\s@]{1,500}@|https?://(?!\$)[^/\s:@]{1,500}@",
            r"[?&](?:X-Amz-Signature|sig|signature|key)=|hooks\.slack\.com/",
            r"(?-i:\b(?:AKIA|ASIA)[A-Z0-9]{16})|PRIVATE KEY",
            r"\b(?:gh[pousr]_|github_pat_|glpat-|hf_(?=[a-z0-9]{20})|sk-|xox[abp]-)[\w-]{16}",
        )
    ),
    re.IGNORECASE,
)
_SECRET_FILE = re.compile(
    r"(?:^|/)(?:\.aws|\.ssh|\.kube|\.docker|\.gnupg)(?:/|$)|\.netrc$|\.git-credentials$|\.pem$"
    r"|(?:^|/)(?:\.env|id_(?:rsa|ecdsa|ed25519)|token|credentials(?:\.json)?)$"
)
_SHORTEST_RECOGNISED = 6
PoolKeys = dict[str, Any]
NO_KEY_PAIR = "each stack makes its own SSH key; add your public key under `ssh.authorized_keys`"
CREDENTIAL = "credentials are never copied; Muster uses your AWS profile and a job's `secrets`"
HOLDS_CREDENTIAL = "left out, as it may hold a credential; pass that through a job's `secrets`"
STAND_IN_TYPE = "m5.large"
_Region = Annotated[str, v.shaped(r"[a-z]+(-[a-z]+)+-\d+", "a region, like us-west-2"), AnyCase]
_Ami = Annotated[str, v.shaped(r"ami-[0-9a-f]{8,17}", "an id like ami-0123456789abcdef0"), AnyCase]
_Image = Annotated[str, v.shaped(r"\w[\w.:/@-]*", "a container image, like rayproject/ray:2.9.0")]
_MOST_GROUPS = 3
MOST_NODES = 10_000
_FIRST_KEYS = ("instance_type", "nodes", "min_nodes", "max_nodes", "market", "max_price", "image")


class Credentials:
    """Finds credentials in text, by their shape or as values of the same file's secret keys.

    An import leaves them out. When in doubt, a text is one.
    """

    def __init__(self, root: Field) -> None:
        self._values = {text for text in _stated(root, False) if len(text) >= _SHORTEST_RECOGNISED}

    def are_in(self, text: str) -> bool:
        return bool(_SECRET_TEXT.search(text)) or any(value in text for value in self._values)


def is_secret_file(path: str) -> bool:
    return bool(_SECRET_FILE.search(path))


def _stated(field: Field, secret: bool) -> Iterator[str]:
    """The values of keys such as `git_pass`, which a command elsewhere may repeat."""
    if secret and isinstance(field.value, str):
        yield field.value
    for child in field.children():
        harmless = child.key.lower().endswith("region") or "/" in child.key
        yield from _stated(child, not harmless and bool(_SECRET_NAME.search(child.key)))


class Draft:
    """A stack's config while an importer fills it in."""

    def __init__(self, reader: DocumentReader) -> None:
        self.reader = reader
        self.credentials = Credentials(reader.root)
        self.name = ""
        self.region: str | None = None
        self.pools: dict[str, PoolKeys] = {}
        self.config: dict[str, Any] = {}
        self.job: dict[str, Any] = {}
        self._groups: dict[str, Field] = {}

    def set_region(self, field: Field) -> None:
        self.region = field.checked(_Region)
        if not self.region:
            field.note("gives no region; set `aws:region` before `pulumi up`")

    def put(self, section: str, key: str, value: object) -> None:
        if value:
            self.config.setdefault(section, {})[key] = value

    def allowed_name(self, kind: str, wanted: str, source: Field, taken: Iterable[str]) -> str:
        stem = re.sub(r"[^\w-]+", "-", wanted, flags=re.ASCII).strip("-")
        name = _unique((stem if stem[:1].isalpha() else f"{kind}-{stem}")[:32], taken)
        if name != wanted:
            self.reader.note(
                "renamed, since a name is a letter and then up to 31 letters, digits, _ and -",
                f"{source.name} (now {name})",
            )
        return name

    def add_pool(self, wanted: str, source: Field) -> tuple[str, PoolKeys]:
        """The other tools use neither EFA nor a placement group unless they are asked to."""
        name = self.allowed_name("pool", wanted, source, self.pools)
        self.pools[name] = {"efa": False, "placement": False}
        return name, self.pools[name]

    def instance_type(self, field: Field) -> str:
        if not field:
            raise field.error("is missing", "Name the machine's type there, like m5.large.")
        if found := field.checked(v.InstanceType):
            return str(found)
        field.note(f"{STAND_IN_TYPE} stands in for it")
        return STAND_IN_TYPE

    def image(self, field: Field) -> str | None:
        if field.word().startswith("resolve:ssm:/"):
            return str(field.checked(v.ImageName, field.word().removeprefix("resolve:ssm:")))
        found: str | None = field.checked(_Ami)
        return found

    def disk(self, gb: int, kind: Field, *tuning: tuple[str, Field]) -> dict[str, Any]:
        """Whatever AWS would refuse for the disk's type is left out."""
        disk: dict[str, Any] = {"gb": gb} if gb else {}
        wanted = {key: field.count(0) for key, field in tuning if field.count(0)}
        kinds = {"type": kind.word().lower()} if kind else {}
        for dropped in ((), ("throughput",), ("iops",), ("iops", "throughput")):
            kept = {key: value for key, value in wanted.items() if key not in dropped}
            if _fits(kinds | kept):
                for key, field in tuning:
                    if key in wanted and key in dropped:
                        field.note("left out, as it does not suit the disk's type or other figures")
                return disk | kinds | kept
        for field in (kind, *(field for _, field in tuning if field)):
            field.note("left out; a disk is gp3, gp2, or io1 or io2 with its IOPS, and gp3 is used")
        return disk

    def set_profile(self, field: Field) -> None:
        if not (profile := field.checked(v.ProfileName)):
            return
        iam = self.config.setdefault("iam", {"instance_profile": profile})
        if iam["instance_profile"] == profile:
            field.note(
                "is now every pool's instance profile; its role needs the permissions of a "
                "Muster node, to send logs and outputs to the store"
            )
        else:
            field.note("left out, since all pools share one instance profile")

    def add_groups(self, field: Field) -> None:
        for item in field.items():
            if group := item.checked(v.SecurityGroupId):
                self._groups.setdefault(group, item)

    def add_tag(self, field: Field, key: str, value: str) -> None:
        if _SECRET_NAME.search(key) or self.credentials.are_in(value):
            field.note(HOLDS_CREDENTIAL)
        elif not value:
            field.note("left out, since a tag needs a value")
        elif field.checked(v.TagKey, key, or_note=True) and field.checked(
            v.TagValue, value, or_note=True
        ):
            tags = self.config.setdefault("tags", {})
            same = next((each for each in tags if each.lower() == key.lower()), key)
            if tags.setdefault(same, value) != value:
                field.note("left out, since all pools share one value for each tag")

    def add_tag_list(self, field: Field) -> None:
        for tag in field.items():
            self.add_tag(tag, tag["Key"].word(), tag["Value"].word())

    def set_container(self, field: Field, image: str, options: Iterable[tuple[Field, str]]) -> None:
        if not field.checked(_Image, image):
            return
        args: list[str] = []
        for source, text in options:
            try:
                words = shlex.split(text)
            except ValueError:
                raise source.error("has a quote that is never closed", "Close it.") from None
            if self.credentials.are_in(f" {text}"):
                source.note(HOLDS_CREDENTIAL)
            elif re.search(r"[$`]|(?:^|[\s=])~", text):
                source.note("left out, since no shell expands `container.args`; add it spelt out")
            else:
                args += words
        self.job["container"] = {"image": image, "args": args} if args else image

    def finish(self) -> dict[str, Any]:
        self._place_groups()
        pools = {
            name: {key: pool[key] for key in sorted(pool, key=_place) if pool[key] not in _UNSET}
            for name, pool in self.pools.items()
        }
        job = {key: value for key, value in self.job.items() if value}
        config = {"pools": pools, **self.config, "job_defaults": job}
        return {key: value for key, value in config.items() if value}

    def _place_groups(self) -> None:
        in_vpc = "network" in self.config or any(p.get("subnet_ids") for p in self.pools.values())
        kept = list(self._groups)[: _MOST_GROUPS if in_vpc else 0]
        self.put("network", "security_group_ids", kept)
        for group, field in self._groups.items():
            if not in_vpc:
                field.note("left out, since the stack makes a new VPC; see `network.vpc_id`")
            elif group not in kept:
                field.note(f"left out, since nodes take {_MOST_GROUPS} of your security groups")
            elif len(self.pools) > 1:
                field.note("now applies to every pool")


_UNSET: tuple[object, ...] = (None, [], {})


def _place(key: str) -> int:
    return _FIRST_KEYS.index(key) if key in _FIRST_KEYS else len(_FIRST_KEYS)


def _unique(stem: str, taken: Iterable[str]) -> str:
    folded = {name.lower() for name in taken}
    names = (f"{stem[:28]}-{n}" if n > 1 else stem for n in range(1, len(folded) + 2))
    return next(name for name in names if name.lower() not in folded)


def max_nodes(field: Field, wanted: int) -> int:
    """A pool's maximum. Other tools' files say "no limit" with a number above ours."""
    if wanted > MOST_NODES:
        field.note(f"lowered, since a pool has at most {MOST_NODES:,} nodes")
    return min(wanted, MOST_NODES)


def idle_timeout(field: Field, default: float) -> str:
    if not (minutes := field.number(default)):
        field.note("1m is used, since an idle timeout cannot be 0")
    return f"{min(minutes or 1, 500_000):f}".rstrip("0").rstrip(".") + "m"


def _fits(disk: dict[str, Any]) -> bool:
    try:
        Disk.parse(disk, "")
    except BadInput:
        return False
    return True
