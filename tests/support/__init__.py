import os

DEVICE = os.environ.get("SAECLI_TEST_DEVICE", "cpu")
