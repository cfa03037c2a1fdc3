"""What a worker calls in a handler's file."""

import textwrap

import pytest

from tests.support.faulty import error_of
from tests.support.server import write_mar


def handler_class(name, base=""):
    return f"class {name}({base}):\n    def handle(self, data, context): return [type(self).__name__]\n"


HELPER = "class Helper: pass\n"
FUNCTION = "def serve(data, context): return data and ['serve']\n"
SINGLETON = textwrap.dedent("""
    class Service:
        initialized, loads = False, 0

        def initialize(self, context):
            self.loads += 1
            self.initialized = True

    service = Service()

    def handle(data, context):
        if not service.initialized:
            service.initialize(context)
        return data and [service.loads]
""")
CHOICES = {
    "second-class": (HELPER + handler_class("A") + "class Error(Exception): pass", "handler.py", "A"),
    "chain": (handler_class("A") + "class B(A): pass\nclass C(B): pass\n" + HELPER, "handler.py", "C"),
    "alias": (handler_class("A") + "Other = A", "handler.py", "A"),
    "imported-base": ("from base import Base\nclass A(Base): pass", "handler.py", "A"),
    "imported-rival": ("from base import Base\n" + handler_class("A"), "handler.py", "A"),
    "named-class": (handler_class("A") + handler_class("B"), "handler.py:B", "B"),
    "named-base": (handler_class("A") + "class B(A): pass", "handler.py:A", "A"),
    "named-function": (handler_class("A") + FUNCTION, "handler.py:serve", "serve"),
    "named-method": (HELPER + handler_class("A"), "handler.py:handle", "A"),
    "inherited-method": ("from base import Base\nclass A(Base): pass", "handler:handle", "A"),
    "no-suffix": (handler_class("A") + FUNCTION, "handler:serve", "serve"),
    "path-when-packed": (handler_class("A"), "src/models/handler.py", "A"),
    "bom-and-crlf": ("\ufeff" + handler_class("A").replace("\n", "\r\n"), "handler.py", "A"),
}


@pytest.mark.parametrize("case", CHOICES)
def test_the_entry_point_is_chosen(server, case):
    source, handler, expected = CHOICES[case]
    server.deploy(case, {"handler.py": source, "base.py": handler_class("Base")}, handler=handler)
    assert server.predict(case).text == expected


@pytest.mark.parametrize(
    ("source", "handler", "told"),
    [
        (handler_class("A") + handler_class("B"), "handler.py", "(A, B); choose one, as in handler.py:A"),
        (handler_class("A") + FUNCTION, "handler.py:Nope", "no class or function 'Nope'; it has A, serve"),
        (HELPER, "handler.py", "needs a class with a `handle` method"),
        (HELPER, "other.py", "'other.py' is not in the archive"),
    ],
)
def test_an_unclear_entry_point_is_refused_with_the_choices(server, source, handler, told):
    write_mar(server.store / "unclear.mar", source, handler)
    assert told in error_of(server.register("unclear.mar", initial_workers=1), 500)


def test_a_function_over_a_singleton_loads_once_without_a_warning(server, deploy, isolation):
    model = deploy(SINGLETON, isolation=isolation)
    assert [model.answer() for _ in range(3)] == [1, 1, 1]
    assert model.logged("never sets") == []


def test_a_singleton_that_reloads_for_every_request_gets_one_warning(server, deploy, isolation):
    source = SINGLETON.replace("self.initialized = True", "print('load', self.loads)")
    model = deploy(source, isolation=isolation)
    assert [model.answer() for _ in range(3)] == [2, 3, 4]
    model.wait_logged("load 4")
    (line,) = model.logged("Service.initialize never sets self.initialized")
    assert "WARNING" in line
