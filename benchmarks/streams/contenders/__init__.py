"""Each library's way to do a job. A process imports only its own."""

import os

from tests.streams.servers import KEY, OFFLINE, SECRET

os.environ.update(
    OFFLINE,
    HF_DATASETS_OFFLINE="1",
    HF_HUB_OFFLINE="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
    # With keys at hand, no client looks for the user's, or asks a cloud's metadata service.
    AWS_ACCESS_KEY_ID=KEY,
    AWS_SECRET_ACCESS_KEY=SECRET,
    AWS_DEFAULT_REGION="us-east-1",
)


def location(folder: os.PathLike, endpoint: str | None) -> str:
    return f"s3://{os.path.basename(folder)}" if endpoint else os.fspath(folder)
