"""Private. Qualcomm's NPU (HTP), through its QNN compiler."""
