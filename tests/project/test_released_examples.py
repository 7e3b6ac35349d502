"""Each example of 0.1.0, with weights that it saved and the output that it then gave."""

import pytest
import torch

import modspec
from support import ROOT

RELEASED = torch.load(ROOT / "tests" / "examples_0.1.0.pt", weights_only=True)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_spec_and_checkpoint_give_the_same_output(name, spec_file):
    spec_file(RELEASED["llama.mod"]["source"], "llama.mod")
    saved = RELEASED[name]
    package = modspec.load(spec_file(saved["source"]), **saved["params"])
    model = getattr(package, package.__all__[0])().eval()
    model.load_state_dict(saved["weights"])
    torch.testing.assert_close(model(*saved["inputs"]), saved["output"], atol=1e-5, rtol=1e-4)
