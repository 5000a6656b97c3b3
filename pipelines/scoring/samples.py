"""The few pictures that stand for a split."""

from collections import Counter
from collections.abc import Sequence

from kdet.pipelines.datasets.records import Record


def showing_every_class(records: Sequence[Record], least: int) -> list[Record]:
    """`least` records, or more if the classes need more.

    Rare classes choose first, and each takes the picture that adds the most classes. The rest are
    spread evenly over the split, since neighbours often show one scene.
    """
    classes = [set(record.truth.labels.tolist()) for record in records]
    pictures = Counter(label for labels in classes for label in labels)
    missing, chosen = set(pictures), []
    for label in sorted(pictures, key=lambda label: (pictures[label], label)):
        if label in missing:
            having = (n for n, labels in enumerate(classes) if label in labels)
            chosen.append(max(having, key=lambda n: len(classes[n] & missing)))
            missing -= classes[chosen[-1]]
    others = sorted(set(range(len(records))) - set(chosen))
    wanted = min(least - len(chosen), len(others))
    chosen += [others[n * len(others) // wanted] for n in range(wanted)]
    return [records[n] for n in sorted(chosen)]
