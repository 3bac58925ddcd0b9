"""Find volumes: NIfTI files, DICOM series, and the masks that belong to them."""
