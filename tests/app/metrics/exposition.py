"""Reading an exposition the way Prometheus does."""

import re

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, body):
        self.text = body.decode()
        types = re.findall(r"^# TYPE (\S+) (\w+)$", self.text, re.MULTILINE)
        self.types = dict(types)
        assert len(self.types) == len(types), "a family appears twice"
        # This parser adds `_total` to counters, which the Prometheus server does not.
        as_written = re.sub(r"^(# TYPE \S+) counter$", r"\1 gauge", self.text, flags=re.MULTILINE)
        self.samples = [s for family in text_string_to_metric_families(as_written) for s in family.samples]
        series = {(s.name, frozenset(item for item in s.labels.items() if item[1])) for s in self.samples}
        assert len(series) == len(self.samples), "a series appears twice"
        for sample in self.samples:
            assert all(
                re.fullmatch(r"(?!__)[A-Za-z_]\w*", n, re.ASCII) for n in (sample.name, *sample.labels)
            )

    def find(self, name, /, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def value(self, name, /, **labels):
        [sample] = self.find(name, **labels)
        return sample.value
