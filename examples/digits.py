"""The 1,797 handwritten digits of 8 x 8 pixels that come with scikit-learn.

They are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), in the UCI Machine
Learning Repository.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Examples = tuple[np.ndarray, np.ndarray]


def load() -> tuple[Examples, Examples]:
    """`(images, labels)` to train on, and a fifth held out."""
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(np.float32(images / 16), labels, test_size=0.2, random_state=0)
    return (x, y), (test_x, test_y)
