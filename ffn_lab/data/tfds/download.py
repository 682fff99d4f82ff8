"""Finds a TensorFlow Datasets builder, and prepares it without ever stalling on the network."""

import functools
from typing import Any
from unittest import mock

import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import downloader

from ffn_lab.errors import DataUnavailableError, InputError, first_line, suggestion
from ffn_lab.system.console import say

STALL_SECONDS = 6.0


def find_builder(name: str, data_dir: str) -> Any:
    if ":" in name:
        raise InputError(
            f"{name} is a community data set, which runs downloaded code. It is refused."
        )
    # With community data sets visible, TFDS looks for names in a gs:// bucket.
    with tfds.core.visibility.set_availables_tmp([tfds.core.visibility.DatasetType.TFDS_PUBLIC]):
        try:
            return tfds.builder(name, data_dir=data_dir)
        except Exception as error:
            known = tfds.list_builders(with_community_datasets=False)
            if name.split("/")[0] in known:
                raise InputError(f"TFDS cannot open {name}: {first_line(error)}.") from error
            raise InputError(
                f"{name} is neither a folder nor a data set of TensorFlow Datasets. "
                + (suggestion(name, [*known, "digits"]) or "Try fashion_mnist or digits.")
            ) from None


def prepare(builder: Any, offline: bool) -> None:
    if builder.is_prepared():
        return
    remedy = "Give --data_dir a folder with a prepared copy, or go online."
    if offline:
        raise DataUnavailableError(
            f"{builder.name} is not in {builder.data_dir_root}, and --offline forbids a download. "
            + remedy
        )
    say(f"Downloading {builder.name} to {builder.data_dir_root}")
    # TFDS has no setting for either: it retries ten times, and waits for ever.
    with_timeout = functools.partial(downloader._open_with_requests, timeout=STALL_SECONDS)
    with mock.patch.multiple(downloader, MAX_RETRIES=1, _open_with_requests=with_timeout):
        try:
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        except Exception as error:
            raise DataUnavailableError(
                f"{builder.name} could not be downloaded and prepared: {first_line(error)}. "
                + remedy
            ) from error
