"""Errors as common libraries write them: which a person would count together, and which apart."""

import pytest

from echomq.inspection import Filter, error_kind
from echomq.model import Job, State

# Each text, with two values for its {} that make the same error.
SAME = [
    ("LookupError: no customer {!r}", "ada@example.com", "o'brien@mail.example.org"),
    ("LookupError: no customer {!r}", "12 High Street, Leeds", "Ada"),
    ("LookupError: no customer {!r}", "Flat 2, 12 High Street, Leeds", "1 Long Old Mill Road"),
    ("LookupError: no customer {}", "ada@example.com", "bob+x@example.org"),
    ("LookupError: no user {}", 404, 503),
    ("ValueError: order {} was declined", 404, 12345),
    ("ValueError: balance is {}", -12.5, "1,200.00"),
    ("ValueError: invalid literal for int() with base 10: {!r}", "abc", "12 kg"),
    ("ValueError: time data {!r} does not match format '%Y-%m-%d'", "soon", "31/01/2030"),
    ("ValueError: {!r} is not a valid Colour", "mauve", "teal"),
    ("KeyError: {!r}", 17, 404),
    ("KeyError: {!r}", "ada@example.com", "cus_NffrFeUfNV2Hib"),
    ("KeyError: {!r}", "user_17", "123e4567-e89b-12d3-a456-426614174000"),
    ("FileNotFoundError: [Errno 2] No such file or directory: {!r}", "/tmp/a.csv", "b c.pdf"),
    ("OSError: cannot read {}", "/srv/up/ada/a.png", r"C:\Users\bob\b.png"),
    ("OSError: cannot read {}", "uploads/ada/a.png", "uploads/bob/cv.pdf"),
    ("HTTPError: 503 Server Error: Unavailable for url: {}", "https://a.io/x?y=z", "http://b.io"),
    ("HTTPStatusError: Client error '404 Not Found' for url {!r}", "https://a.io/x", "http://b/y"),
    ("ClientResponseError: 502, message='Bad Gateway', url={!r}", "https://a.io/x", "http://b/y"),
    ("ConnectionError: Error 111 connecting to {}. Refused.", "10.0.0.1:6379", "10.2.3.44:6380"),
    ("OSError: no route to {}", "2001:db8::1", "10.0.0.1"),
    ("MaxRetryError: Max retries exceeded with url: {} (Caused by <C at 0x7f3a>)", "/v1/a", "/b"),
    ("IntegrityError: DETAIL:  Key (email)=({}) already exists.", "ada", "b (c)"),
    ("IntegrityError: (1062, \"Duplicate entry {!r} for key 'users.email'\")", "ada", "bob"),
    (
        "InvalidRequestError: Request {}: No such customer",
        "req_Xy12AbCdEfGhIj",
        "req_qwErtyuioPasdf",
    ),
    ("SMTPRecipientsRefused: {{{!r}: (550, b'No such user')}}", "a@b.co", "c@d.co"),
    ("JSONDecodeError: Expecting value: line 1 column {0} (char {0})", 1, 500),
    ("ValidationError: bad [type=int_parsing, input_value={!r}, input_type=str]", "a", ["b"]),
    ("TimeoutError: not done by {}", "2030-01-31T09:00:00+00:00", "2031-02-01 10:00:01.5"),
    ("DoesNotExist: no rows with ids {}", [1], [2, 3, 4]),
    ("RuntimeError: commit {} is gone", "9fceb02d0ae5", "01ARZ3NDEKTSV4RRFFQ69G5FAV"),
    ("dependency {} failed", "JOB0Nc1aZxKq9P", "JOB0NbAb1xcFCy"),
    ("ValueError: got {} items", 200, 404),
    ("ValueError: {} is too many", 200, 404),
    ("IncompleteRead: IncompleteRead({} bytes read)", 200, 404),
]

# Each text, with two values that make different errors.
APART = [
    ("RuntimeError: HTTP {}", 503, 404),
    ("RuntimeError: upstream returned {} for order 7", 503, 401),
    ("ConnectionError: https://a.io/hooks answered {} after 260 ms", 502, 410),
    ("RuntimeError: the call failed with {}", 503, 401),
    ("HTTPError: HTTP Error {}: no", 503, 404),
    ("HTTPError: {} Client Error: no for url: https://a.io/x", 401, 404),
    ("HTTPError: {}", 401, 404),
    ("HTTPStatusError: Client error '{}' for url 'https://a.io/x'", "404 Not Found", "410 Gone"),
    ("ClientResponseError: {}, message='no', url='https://a.io'", 502, 503),
    ("APIStatusError: Error code: {} - {{'error': 'no'}}", 429, 500),
    ("ApiError: status_code={}", 429, 500),
    ("ApiError: {{'status': {}}}", 429, 500),
    ("ApiError: {{'code': {!r}}}", "card_declined", "expired_card"),
    ("ApiException: ({}) Reason: no", 403, 404),
    ("ClientError: An error occurred ({}) when calling the HeadObject operation", 403, 404),
    ("ClientError: An error occurred ({}) when calling GetObject", "NoSuchKey", "AccessDenied"),
    ("OSError: [Errno {}] no", 28, 13),
    ("gaierror: [Errno {}] no", -2, -3),
    ("OperationalError: ({}, 'no')", 1213, 2006),
    ("DatabaseError: ORA-{}: no", "00001", "00942"),
    ("DatabaseError: SQLSTATE {}", "23505", "40P01"),
    ("SMTPDataError: ({}, b'no')", 451, 554),
    ("CalledProcessError: Command '['gs', '/tmp/a']' returned non-zero exit status {}.", 1, 137),
    ("the process was killed by signal {}", 9, 11),
    ("KeyError: {!r}", "email", "name"),
    ("KeyError: {!r}", "address_line_1", "address_line_2x"),
    ("AttributeError: 'NoneType' object has no attribute {!r}", "id", "total"),
    ("AttributeError: {!r} object has no attribute 'id'", "NoneType", "Order"),
    ("NameError: name {!r} is not defined", "foo", "bar"),
    ("ModuleNotFoundError: No module named {!r}", "yaml", "a.b"),
    ("TypeError: f() got an unexpected keyword argument {!r}", "a", "b"),
    ("TypeError: f() missing 1 required positional argument: {!r}", "a", "b"),
    ("TypeError: unsupported operand type(s) for +: 'int' and {!r}", "str", "Decimal"),
    ('UndefinedColumn: column "{}" does not exist', "total", "tax"),
    ('IntegrityError: duplicate key value violates unique constraint "{}"', "a_pkey", "b_key"),
    ("IntegrityError: (1062, \"Duplicate entry 'a' for key {!r}\")", "email", "name"),
    ("OperationalError: (2006, {!r})", "The server has gone away", "The server is shutting down"),
    ("{}Error: no", "S3", "EC2"),
]


@pytest.mark.parametrize(("text", "one", "other"), SAME)
def test_values_that_vary_do_not_make_another_kind(text, one, other):
    assert error_kind(text.format(one)) == error_kind(text.format(other))


@pytest.mark.parametrize(("text", "one", "other"), APART)
def test_codes_and_the_programs_names_do(text, one, other):
    assert error_kind(text.format(one)) != error_kind(text.format(other))


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("S3Error: 3 tries in 1.5s", "S3Error: <n> tries in <n>s"),
        ("<Row at 0x7f3a2c> of order_1234", "<Row at <id>> of order_<n>"),
        ("commit 9fceb02d0ae5 of 123456789 defaced", "commit <id> of <n> defaced"),
        ("HTTP 503 from https://a.io/x: can't, won't", "HTTP 503 from <url>: can't, won't"),
    ],
)
def test_a_kind_stays_readable(error, kind):
    assert error_kind(error) == kind


def test_a_placeholder_in_an_error_filter_matches_a_code_too():
    job = Job("JOB0Nc1aZxKq9P", State.DEAD, 1, 1, 1, b"x", last_error="HTTP 503 (try 2)")
    assert Filter(error="http <n> (try <n>)").accepts(job)
    assert not Filter(error="http <id>").accepts(job)
