"""Writers of archive-style DICOM files that contain a fictitious patient's details."""

import io

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space
from support import write_video

PATIENT_NAME = "Zzyzx"


def create_dataset(syntax=uid.ExplicitVRLittleEndian, sop_class=uid.VLEndoscopicImageStorage):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class, "1.2.3.4"
    dataset.PatientName, dataset.PatientID = f"{PATIENT_NAME}^Test", f"{PATIENT_NAME}-1"
    dataset.InstitutionName, dataset.ImageComments = f"{PATIENT_NAME} clinic", PATIENT_NAME
    return dataset


def write_dicom(path, frames, syntax=uid.ExplicitVRLittleEndian, model="RGB", fragments=1, **tags):
    """Write RGB `frames` in transfer `syntax` and colour `model`, in `fragments` parts each."""
    dataset = _create_image_dataset(frames, syntax, model, tags)
    stored = np.stack(frames)
    if model.startswith("YBR_FULL") and syntax != uid.JPEGBaseline8Bit:
        stored = convert_color_space(stored, "RGB", "YBR_FULL")
    if syntax in _ENCODERS:
        encoded = [_ENCODERS[syntax](frame) for frame in stored]
        dataset.PixelData = encapsulate(encoded, fragments, has_bot=False)
    elif model == "YBR_FULL_422":
        pairs = stored.reshape(-1, 6)
        dataset.PixelData = pairs[:, [0, 3, 1, 2]].tobytes()
    else:
        planar = np.moveaxis(stored, 3, 1) if dataset.PlanarConfiguration else stored
        dataset.PixelData = planar.tobytes()
    return save_dataset(path, dataset)


def write_dicom_stream(path, frames, syntax, codec, suffix, fragments=1, rate=25, **tags):
    """Write `frames` as an embedded video stream of `codec`, in `fragments` parts."""
    stream_path = write_video(path.with_name(f".inner{suffix}"), frames, codec, rate)
    dataset = _create_image_dataset(frames, syntax, "YBR_PARTIAL_420", tags)
    dataset.PixelData = encapsulate([stream_path.read_bytes()], fragments, has_bot=False)
    stream_path.unlink()
    return save_dataset(path, dataset)


def save_dataset(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def _create_image_dataset(frames, syntax, model, tags):
    dataset = create_dataset(syntax)
    dataset.Rows, dataset.Columns = frames[0].shape[:2]
    dataset.SamplesPerPixel = 3 if frames[0].ndim == 3 else 1
    dataset.PhotometricInterpretation, dataset.PlanarConfiguration = model, 0
    dataset.BitsAllocated = dataset.BitsStored = 8 * frames[0].itemsize
    dataset.HighBit, dataset.PixelRepresentation = dataset.BitsStored - 1, 0
    if len(frames) > 1:
        dataset.SOPClassUID, dataset.NumberOfFrames = uid.VideoEndoscopicImageStorage, len(frames)
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def _encode_baseline_jpeg(rgb):
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=95, subsampling="4:2:2")
    return buffer.getvalue()


_ENCODERS = {
    uid.JPEGBaseline8Bit: _encode_baseline_jpeg,
    uid.JPEGLosslessSV1: lambda samples: imagecodecs.jpeg8_encode(
        samples, lossless=True, predictor=1, colorspace="RGB", outcolorspace="RGB"
    ),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda rgb: imagecodecs.jpeg2k_encode(rgb, 0, codecformat="J2K"),
    uid.HTJ2K: lambda rgb: b"\xff\x4f\xff\x51",
}
