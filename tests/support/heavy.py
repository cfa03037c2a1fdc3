"""The faulty handler, but it takes `mb` of memory as it loads, and notes each load in the file `loads`."""

from tests.support.faulty import FAULTY

HEAVY = FAULTY.replace(
    """            if "broken_while\"""",
    """            self.weights = b"x" * (settings.get("mb", 0) * 10**6)
            if "loads" in settings:
                with open(settings["loads"], "a") as file:
                    file.write("load\\n")
            if "broken_while\"""",
)
