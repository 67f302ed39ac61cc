"""The ten rows of the paper's Table 4. `paper` is its CIDEr: COCO's test split, Swin, cross-entropy."""

from typing import Any

ROWS = {  # DMSE, DDR's mode, the paper's CIDEr.
    "baseline": (False, None, 92.2),
    "dmse": (True, None, 122.2),
    "spatial": (False, "spatial", 119.2),
    "channel": (False, "channel", 119.3),
    "parallel": (False, "parallel", 119.9),
    "cascade": (False, "cascade", 120.9),
    "dmse+spatial": (True, "spatial", 123.1),
    "dmse+channel": (True, "channel", 122.6),
    "dmse+parallel": (True, "parallel", 123.1),
    "full": (True, "cascade", 124.2),
}


def get_sweep() -> dict[str, dict[str, Any]]:
    return {
        name: {"model.dmse.enabled": dmse, "model.ddr.layers": 1 if mode else 0, "paper": paper}
        | ({"model.ddr.mode": mode} if mode else {})
        for name, (dmse, mode, paper) in ROWS.items()
    }
