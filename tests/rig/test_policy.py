import pytest

from tests.rig.policy import Need, allows

READ = {"Effect": "Allow", "Action": "s3:Get*", "Resource": "arn:aws:s3:::b/dev/*"}


def permitted(need, *statements):
    return allows({"Statement": list(statements)}, need)


@pytest.mark.parametrize(
    ("action", "key", "expected"),
    [
        ("s3:GetObject", "dev/a/b", True),
        ("S3:getobject", "dev/a", True),
        ("s3:PutObject", "dev/a", False),
        ("s3:GetObject", "Dev/a", False),
        ("s3:GetObject", "dev2/a", False),
    ],
)
def test_actions_ignore_case_and_resources_do_not(action, key, expected):
    assert permitted(Need(action, f"arn:aws:s3:::b/{key}"), READ) is expected


def test_a_denial_wins():
    deny = {"Effect": "Deny", "NotAction": "s3:List*", "Resource": "*/keys/*"}
    assert permitted(Need("s3:GetObject", "arn:aws:s3:::b/dev/a"), READ, deny)
    assert not permitted(Need("s3:GetObject", "arn:aws:s3:::b/dev/keys/a"), READ, deny)


@pytest.mark.parametrize(
    ("operator", "wanted", "actual", "expected"),
    [
        ("StringEquals", "a", "a", True),
        ("StringEquals", "a", None, False),
        ("StringEqualsIfExists", "a", None, True),
        ("StringNotEquals", ["a", "b"], "b", False),
        ("StringNotEquals", "a", None, True),
        ("StringLike", ["x", "a/*"], "a/b", True),
        ("ForAllValues:StringEquals", ["a"], ["a", "b"], False),
        ("ForAnyValue:StringEquals", ["a"], ["a", "b"], True),
        ("Null", "true", None, True),
    ],
)
def test_conditions(operator, wanted, actual, expected):
    statement = READ | {"Resource": "*", "Condition": {operator: {"s3:Prefix": wanted}}}
    assert permitted(Need("s3:GetObject", "*", {"s3:prefix": actual}), statement) is expected


def test_an_unknown_operator_is_an_error():
    with pytest.raises(KeyError):
        permitted(Need("s3:GetObject"), READ | {"Resource": "*", "Condition": {"New": {"k": "v"}}})
