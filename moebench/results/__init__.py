"""What a run stores, and the store itself."""

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)
