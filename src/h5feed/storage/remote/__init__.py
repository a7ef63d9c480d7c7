"""Files behind URLs. The core moves their bytes, and these modules tell it where from."""
