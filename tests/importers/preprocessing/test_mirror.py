"""Photos overrule a family's way only on strong evidence."""

import numpy as np
import pytest

from nms_onnx.importers.preprocessing.mirror import Support, clearly_stronger


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ([0.77], [0.02], False),  # one dark photo with no face
        ([0.45, 0.65, 0.61], [0.04, 0.68, 0.06], False),  # grey photos with no face
        ([0.65, 0.46, 0.66, 0.04, 0.21, 2.12, 0.38, 0.5], [0.59, 0.18, 0.06, 0.16, 0.3, 1.57, 0.25, 0.23], False),
        ([0.93, 1.13, 4.88, 1.39, 1.13], [0, 0, 0.02, 0, 0], True),
    ],
)
def test_junk_is_no_evidence(one, other, expected):
    one, other = (Support(np.array(each), np.zeros(len(each)), np.zeros(len(each))) for each in (one, other))
    assert clearly_stronger(one, other) == expected
