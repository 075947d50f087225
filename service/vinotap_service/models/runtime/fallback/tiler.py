"""The fallback's Tiler. Only the model's own processor knows how it cuts an image, so this passes it on whole."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from vinotap_service.chat.messages import Detail
from vinotap_service.errors import Reason, RequestError
from vinotap_service.media.tiling import Layout


@dataclass
class WholeImageTiler:
    marker: str = ""
    placeholder: int = -1
    indivisible: bool = False

    def count_tokens(self, width: int, height: int, detail: Detail) -> int:
        if detail == "low":
            raise RequestError(Reason.UNSUPPORTED, "This model runs on the fallback engine, which has no low detail.")
        return 1  # a lower bound

    def lay_out(self, image: Image.Image, detail: Detail) -> Layout:
        """The text is empty: get it from `FallbackRunner.expand`."""
        return Layout("", [(np.asarray(image), 1)])
