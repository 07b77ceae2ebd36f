from polypsight.media.dicom.header import classify_dicom as dicom_kind  # noqa  # fmt: skip  # RENAMED
