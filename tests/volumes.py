"""Write NIfTI files and DICOM series."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid


def blob(seed, shape=(12, 10, 8)):
    return np.random.default_rng(seed).integers(0, 1000, shape).astype(np.int16)


def write_nifti(path, values, affine=None, kind=nibabel.Nifti1Image):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    kind(values, np.diag([1.5, 1, 2, 1]) if affine is None else affine).to_filename(path)
    return str(path)


def write_case(scan, mask, seed, shape=(12, 10, 8), affine=None):
    """The mask marks where the scan is above 700."""
    write_nifti(scan, values := blob(seed, shape), affine)
    write_nifti(mask, (values > 700).astype(np.uint8), affine)


def write_series(folder, values, positions=None, name="{}.dcm", slopes=None, **tags):
    """`values` is [slices, rows, columns]. The files' names are in no order of space."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    positions = positions or [(5, -7, 2.5 * at) for at in range(len(values))]
    series = generate_uid(entropy_srcs=[str(folder), name])
    for at, (pixels, position) in enumerate(zip(values, positions, strict=True)):
        file = pydicom.Dataset()
        file.file_meta = pydicom.dataset.FileMetaDataset()
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        file.SOPClassUID, file.SeriesInstanceUID = CTImageStorage, series
        file.set_pixel_data(pixels, "MONOCHROME2", 16)
        file.SOPInstanceUID = generate_uid(entropy_srcs=[series, str(at)])
        file.ImagePositionPatient = [round(float(number), 4) for number in position]
        file.ImageOrientationPatient, file.PixelSpacing = [1, 0, 0, 0, 1, 0], [0.5, 0.75]
        file.RescaleSlope, file.RescaleIntercept = (slopes[at] if slopes else 1), -1024
        file.InstanceNumber = at + 1
        file.update(tags)
        file.save_as(Path(folder, name.format(at * 7 % 11)), enforce_file_format=True)
    return str(folder)
