"""Decode volumes and their masks, from NIfTI files and DICOM series."""
