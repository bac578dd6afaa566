"""Under its annotation a value arrives equal and of the same types, or is refused."""

import enum
import functools
import json
import sys
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest

import dtpg
from dtpg.model import names, payloads
from tests.model.values import typed_form

T = TypeVar("T")
BINARY = b"\xff\x00"
PARIS = ZoneInfo("Europe/Paris")
UserId = NewType("UserId", int)


@dataclass
class Deposit:
    cents: int


@dataclass
class Withdrawal:
    cents: int


@dataclass
class Transfer(Deposit):
    to: str = ""


@dataclass
class Ledger:
    entries: list[Deposit]


@dataclass
class Price:
    amount: int

    def __post_init__(self):
        self.amount *= 100


@dataclass
class Address:
    email: str

    def __post_init__(self):
        self.email = self.email.lower()


@dataclass
class Ticket:
    title: str
    id: UUID = field(init=False)

    def __post_init__(self):
        self.id = uuid4()


@dataclass
class Box(Generic[T]):
    content: T


@dataclass
class Crate(Box[list[T]], Generic[T]):
    label: T


@dataclass
class Purse(Box[Decimal]):
    pass


class Tags(list[UUID]):
    pass


class Sku(str):
    __slots__ = ()


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Planet(enum.Enum):
    EARTH = (5.97, 6.37)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Node(typing.TypedDict):
    seal: bytes
    children: "typing.NotRequired[list[Node]]"


@dataclass
class Tree:
    root: Node | None


class Pair(NamedTuple):
    node: Node
    weight: Decimal = Decimal(1)


@attrs.define
class Parcel:
    _weight: Decimal
    inside: list[Deposit] = attrs.field(factory=list)


@attrs.define
class Doubled:
    n: int = attrs.field(converter=lambda n: n * 2)


class Label(msgspec.Struct, rename="camel", tag=True):
    printed_on: date
    file: Path
    size: Size = Size.SMALL


class Aliased(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(serialize_by_alias=True)
    user_id: int = pydantic.Field(0, serialization_alias="userId")


class Swapped(pydantic.BaseModel):
    a: int = pydantic.Field(alias="b")
    b: int = pydantic.Field(alias="a")


class Keywords(pydantic.BaseModel):
    type: bytes
    default: bytes = b""
    config: bytes = b""


class Patch(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None


class Settings(pydantic.BaseModel):
    patches: list[Patch] = []
    volume: int = 5
    id: UUID = pydantic.Field(default_factory=uuid4)


class Contact(pydantic.BaseModel):
    name: str | None = None
    phone: str | None = None


class Area(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    side: int
    note: str = pydantic.Field("", exclude=True)
    _visits: int = 0

    @pydantic.computed_field
    @property
    def square(self) -> int:
        return self.side**2


class Scaled(pydantic.BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda n: n * 100)]


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    chip: bytes = BINARY


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    chip: bytes = BINARY


class Home(pydantic.BaseModel):
    pet: Cat | Dog
    tagged: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    owner: Patch | Area | int
    purse: Purse


class Small(pydantic.BaseModel):
    size: Literal[Size.SMALL] = Size.SMALL


class Large(pydantic.BaseModel):
    size: Literal[Size.LARGE] = Size.LARGE


class Email(pydantic.BaseModel):
    channel: str = "email"


class Sms(pydantic.BaseModel):
    channel: str = "sms"


Message = Annotated[
    Annotated[Email, pydantic.Tag("email")] | Annotated[Sms, pydantic.Tag("sms")],
    pydantic.Discriminator(lambda data: data.get("channel", "email")),
]


class Trimmed(pydantic.BaseModel, str_strip_whitespace=True):
    text: str


@dataclass
class Hop:
    count: int = field(compare=False)

    def __post_init__(self):
        self.count += 1


class Entity(pydantic.BaseModel):
    id: int

    def __eq__(self, other):
        return self.id == other.id

    def __hash__(self):
        return self.id


class Customer(Entity):
    name: str


class HasCents(typing.Protocol):
    cents: int


def reordered():
    ordered = OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    return ordered


def visited(area):
    area._visits = 1
    return area


HOME = Home(pet=Dog(), tagged=Dog(), owner=Patch(name="x"), purse=Purse(Decimal(1)))
ARRIVING = [
    (Deposit | Transfer, Transfer(1)),
    (Transfer | Deposit, Deposit(1)),
    (Cat | Dog, Dog()),
    (Home, HOME),
    (Patch | Contact, Contact(phone="1")),
    (Address, Address("A@B")),
    (Ticket, Ticket("t")),
    (Box[bytes], Box(BINARY)),
    (Crate[UUID], Crate([UUID(int=1)], UUID(int=2))),
    (Purse, Purse(Decimal("1.10"))),
    (Page[Deposit], Page[Deposit](items=[Deposit(1)])),
    (Tags, Tags([UUID(int=1)])),
    (dict[Sku, Sku], {Sku("a"): Sku("b")}),
    (Planet, Planet.EARTH),
    (Access, Access.READ | Access.WRITE),
    (Access, Access(0)),
    (Literal[Size.LARGE, b"x", True], Size.LARGE),
    (Literal[1, True], True),
    (dict[Size, int], {Size.LARGE: 3}),
    (dict[Access, int], {Access.READ | Access.WRITE: 3}),
    (dict[Literal[1, "a"], int], {1: 1, "a": 2}),
    (dict[bool | None, int], {True: 1, None: 2}),
    (dict[UserId, float], {UserId(2**70): 1.0}),
    (list[int | float], [1, 1.0, 2**70]),
    (list[Decimal | float], [Decimal("1.5"), 1.5]),
    (list[date | datetime], [date(2030, 1, 1), datetime(2030, 1, 1, tzinfo=UTC)]),
    (str | Path, "a"),
    (PurePosixPath, PurePosixPath("/a")),
    (OrderedDict[str, int], reordered()),
    (defaultdict[str, list[Deposit]], defaultdict(list, a=[Deposit(1)])),
    (Counter[Size], Counter({Size.SMALL: 2})),
    (deque[tuple[int, Deposit]], deque([(1, Deposit(1))])),
    (Iterable[UUID], [UUID(int=1)]),
    (Tree, Tree({"seal": BINARY, "children": [{"seal": b""}]})),
    (Pair, Pair({"seal": BINARY})),
    (list[Parcel], [Parcel(Decimal(1), [Deposit(1)])] * 20),
    (Box[Label], Box(Label(date(2030, 1, 1), Path("a")))),
    (Aliased, Aliased(user_id=5)),
    (Swapped, Swapped(a=1, b=2)),
    (Keywords, Keywords(type=BINARY, default=BINARY, config=BINARY)),
    (Patch, Patch(name=None)),
    (Settings, Settings(patches=[Patch(name="x")], id=UUID(int=1))),
    (Area, Area(side=2)),
    (Annotated[Small | Large, pydantic.Field(discriminator="size")], Large()),
    (Message, Sms()),
    (Trimmed, Trimmed(text=" a ")),
    (Annotated[HasCents, pydantic.PlainValidator(lambda data: Deposit(**data))], Deposit(1)),
]
REFUSED = [
    (Deposit | Withdrawal, Withdrawal(5), "both Deposit and Withdrawal. Give each class a field"),
    (list[Deposit], [Transfer(1)], r"`\[0\]` is a Transfer, and would arrive as its base class"),
    (Any, {"a": Ledger([Transfer(1)])}, r"`a.entries\[0\]` is a Transfer"),
    (Box[str | Path], Box(Path("a")), "`content` is a .*Path that would arrive as another member"),
    (list[int] | tuple[int, ...], (1,), "is a tuple that would arrive as another member"),
    (list[Deposit], (Transfer(1),), "would arrive as its base class"),
    (Entity, Customer(id=1, name="ann"), "would arrive as its base class"),
    (Message, Sms(channel="email"), "is a Sms that would arrive as another member"),
    (Hop, Hop(0), "`count` would arrive changed"),
    (Trimmed, Trimmed(text="a").model_copy(update={"text": "a "}), "`text` would arrive changed"),
    (Price, Price(5), "`amount` would arrive changed.*classmethod"),
    (Any, [Price(5)], r"`\[0\].amount` would arrive changed"),
    (Scaled, Scaled(cents=5), "`cents` would arrive changed"),
    (Doubled, Doubled(1), "`n` would arrive changed"),
    (Area, Area(side=1, note="x"), "`note` is excluded or private"),
    (Area, visited(Area(side=1)), "`_visits` is excluded or private"),
    (Any, {"a": {7: 1, "7": 2}}, "`a` has the keys 7 and '7'"),
    (dict, {7: 1}, r"has the key 7.*dict\[int, ...\]"),
    (dict[int | str, int], {7: 1}, "has the key 7"),
    (list[float], [2**60 + 1], r"0\]?`.*(float cannot hold|valid number)"),
    (deque[int], deque([1], maxlen=3), "maxlen"),
    (defaultdict[str, int], defaultdict(lambda: 5), "default does not follow"),
    (Any, [time(9, tzinfo=PARIS)], r"`\[0\]` has a time zone"),
    (datetime, datetime(1800, 1, 1, tzinfo=PARIS), "Convert it to UTC"),
]


def arrived(value, annotation, known=None):
    payload = payloads.encode_input(value, "input", annotation if known is None else known)
    return payloads.decoder(annotation)(payload, "input")


def name(part):
    return type(part).__name__


@pytest.mark.parametrize(("annotation", "value"), ARRIVING, ids=name)
def test_what_json_can_tell_arrives_whole(annotation, value):
    assert typed_form(arrived(value, annotation)) == typed_form(value)
    assert typed_form(arrived(value, annotation, known=Any)) == typed_form(value)


@pytest.mark.parametrize(("annotation", "value", "message"), REFUSED, ids=name)
def test_what_would_change_is_refused_with_its_field_and_the_fix(annotation, value, message):
    with pytest.raises(dtpg.PayloadError, match=message):
        payloads.encode_input(value, "input", annotation)
    assert payloads.encode_input(value, "input", payloads.UNCHECKED)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Price, {"amount": 5}, Price(5)),
        (float, 5, 5.0),
        (Sequence[int], (1,), [1]),
        (Mapping[str, int], Counter(a=1), {"a": 1}),
        (dict[str, Any], {"on": date(2030, 1, 1)}, {"on": "2030-01-01"}),
        (Annotated[str, pydantic.AfterValidator(str.strip)], " a ", "a"),
        (Deposit, Withdrawal(1), Deposit(1)),
    ],
    ids=name,
)
def test_a_value_of_another_type_is_converted_as_annotated(annotation, value, expected):
    assert typed_form(arrived(value, annotation)) == typed_form(expected)


def test_a_time_keeps_its_instant_and_offset_in_a_repeated_hour():
    second = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=PARIS)
    got = arrived(Box(second), Box[datetime | int | date]).content
    assert (got.astimezone(UTC), got.utcoffset()) == (second.astimezone(UTC), second.utcoffset())


def test_a_zone_arrives_beside_its_time_for_calendar_arithmetic():
    eve = datetime(2030, 3, 30, 9, tzinfo=PARIS)
    at, zone = arrived((eve.astimezone(UTC), PARIS), tuple[datetime, ZoneInfo])
    assert (at.astimezone(zone) + timedelta(days=1)).isoformat() == "2030-03-31T09:00:00+02:00"


def test_leaving_a_zone_with_daylight_time_behind_is_logged_once(caplog):
    for key in ("Australia/Hobart", "Asia/Tokyo", "UTC", "Australia/Hobart"):
        payloads.encode(Box(datetime(2030, 1, 1, tzinfo=ZoneInfo(key))), "input")
    [warning] = caplog.messages
    assert "in Australia/Hobart, which arrives with a fixed UTC offset" in warning


def test_a_typed_dict_keeps_or_refuses_other_keys_if_it_says_so():
    def keys(extra):
        configure = pydantic.with_config(pydantic.ConfigDict(extra=extra))
        return configure(typing.TypedDict("Keys", {"a": int}))

    sent = {"a": 1, "b": [2]}
    assert (arrived(sent, keys("allow")), arrived(sent, keys("ignore"))) == (sent, {"a": 1})
    with pytest.raises(dtpg.PayloadError, match="`b`: Extra inputs"):
        arrived(sent, keys("forbid"))


def test_a_dump_of_the_set_fields_arrives_as_a_model_with_only_those_set():
    got = arrived(Settings(patches=[]).model_dump(exclude_unset=True), Settings)
    assert (got.volume, got.model_dump(exclude_unset=True)) == (5, {"patches": []})


def test_unset_fields_arrive_unset_and_plain_readers_still_see_defaults():
    sent = Settings(patches=[Patch(name=None)])
    got = arrived(sent, Settings)
    assert (got.id, got.patches[0].model_fields_set) == (sent.id, {"name"})
    assert arrived(Patch(name="x"), Patch, known=Any).model_fields_set == {"name"}
    assert json.loads(payloads.encode(sent, "result", Settings))["volume"] == 5


def test_the_senders_default_arrives_though_the_receiver_has_another():
    before, after = (pydantic.create_model("Plan", cents=(int, cents)) for cents in (1000, 2000))
    payload = payloads.encode_input(before(), "input", before)
    assert payloads.decoder(after)(payload, "input").cents == 1000


def test_a_default_that_was_changed_in_place_arrives():
    sent = Settings()
    sent.patches.append(Patch())
    assert arrived(sent, Settings) == sent


def test_models_that_only_unset_fields_tell_apart_are_written_in_full():
    assert arrived(Contact(name="x"), Patch | Contact) == Contact(name="x")


def test_a_receiver_refuses_json_that_stands_for_two_members_unless_it_is_history():
    decode = payloads.decoder(list[Deposit | Withdrawal])
    with pytest.raises(dtpg.PayloadError, match="both Deposit and Withdrawal"):
        decode('[{"cents":5}]', "input")
    assert payloads.decode_accepted(decode, '[{"cents":5}]', "input") == [Deposit(5)]


def test_other_senders_may_use_a_fields_alias_or_its_name():
    class Invoice(pydantic.BaseModel):
        number: int = pydantic.Field(alias="invoiceNumber")

    for text in ('{"invoiceNumber":1}', '{"number":1}'):
        assert payloads.decoder(Invoice)(text, "input").number == 1


def test_any_model_is_written_whole_under_base_model_and_only_read_as_plain_data():
    class Envelope(pydantic.BaseModel):
        body: pydantic.BaseModel | None = None

    assert payloads.encode(Sms(), "result", pydantic.BaseModel) == '{"channel":"sms"}'
    assert payloads.encode(Envelope(body=Sms()), "result") == '{"body":{"channel":"sms"}}'
    assert arrived(Envelope(), Envelope) == Envelope()
    with pytest.raises(dtpg.PayloadError, match="BaseModel has no fields"):
        arrived(Sms(), pydantic.BaseModel)


def test_a_postponed_annotation_is_resolved_through_a_decorator_that_is_an_object():
    @functools.cache
    def book(ctx, entry: "Deposit"): ...

    assert names.input_decoder(book)('{"cents":5}', "input") == Deposit(5)


@dataclass
class Not:
    term: "Not | Times | list[int]"


@dataclass
class Times:
    term: "Not | Times | list[int]"
    factor: int = 1


def test_a_deep_tree_of_alike_members_is_decoded_without_trying_every_path():
    tree = [1]
    for level in range(40):
        tree = Not(tree) if level % 2 else Times(tree)
    one, other = arrived([tree, tree], list[Not | Times])
    assert one == other == tree
    assert one.term is not other.term
    with pytest.raises(dtpg.PayloadError, match="does not fit"):
        payloads.decoder(Not | Times)('{"term":' * 8 + "true" + "}" * 8, "input")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_context_may_be_annotated_with_what_only_type_checkers_import():
    def book(ctx: NotImported, entry: Deposit): ...  # noqa: F821

    dtpg.Worker().add_activity(book)
    assert names.input_decoder(book)('{"cents":5}', "input") == Deposit(5)


def test_a_private_attribute_with_a_factory_is_made_anew():
    class Traced(pydantic.BaseModel):
        cents: int
        _trace: UUID = pydantic.PrivateAttr(default_factory=uuid4)

    assert arrived(Traced(cents=1), Traced).cents == 1


def test_a_serializer_that_changes_a_field_is_named():
    class Rounded(pydantic.BaseModel):
        share: float

        @pydantic.field_serializer("share")
        def short(self, share):
            return round(share, 1)

    with pytest.raises(dtpg.PayloadError, match=r"`share`.*field_serializer"):
        arrived(Rounded(share=0.123), Rounded)


class Lenient:
    def __getattr__(self, name):
        return lambda *args, **options: None


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (range(3), r"range. Use list\("),
        ({"a": 1}.keys(), r"dict_keys. Use list\("),
        (type("int64", (), {"__module__": "numpy"})(), r"int64. Use int\("),
        (Lenient(), "is of type Lenient. Use a dataclass"),
    ],
    ids=["range", "keys", "numpy", "getattr"],
)
def test_a_value_that_json_lacks_is_told_what_to_become(value, message):
    with pytest.raises(dtpg.PayloadError, match=message):
        payloads.encode({"part": value}, "input")
