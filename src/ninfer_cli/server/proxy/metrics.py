"""Merges the Prometheus metrics of several upstreams."""

from collections.abc import Mapping

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families


def merged_metrics(label: str, texts: Mapping[str, str]) -> dict[str, Metric]:
    """Return the families by name. Each text's samples get `label`, with the text's key as its value."""
    families: dict[str, Metric] = {}
    for value, text in texts.items():
        for family in text_string_to_metric_families(text):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                merged.add_sample(sample.name, sample.labels | {label: value}, sample.value)
    return families
