"""The paper's Figure 5: four DDR modes by 0 to 6 layers. The four rows without a layer are one run.

`paper` is its CIDEr on COCO's test split, for the points that its Table 4 gives as numbers.
"""

from typing import Any

ONE_LAYER = {"spatial": 123.1, "channel": 122.6, "parallel": 123.1, "cascade": 124.2}


def get_sweep() -> dict[str, dict[str, Any]]:
    return {
        f"{mode}-{layers}": {
            "model.ddr.mode": mode,
            "model.ddr.layers": layers,
            "paper": {0: 122.2, 1: paper}.get(layers),
        }
        for mode, paper in ONE_LAYER.items()
        for layers in range(7)
    }
