"""The results that Luo et al. published, with a row per condition and a column per attack."""

ATTACK_COLUMNS = ("BFGS", "Sign", "none")  # only MINIMUM_ACCURACY has the last
NETWORKS = "AlexNet / GoogLeNet / VGG"  # the three values of each cell
TABLE_NORM = 5.3  # of the perturbations in their Table 3, in 0-255 units

# Top-5 accuracy (%). With the minimum perturbation: their Table 2. Without one: their Table 3.
MINIMUM_ACCURACY = {
    "MP-Image": ("0.5 / 1.0 / 0.6", "0.0 / 0.1 / 0.1", "78.4 / 87.4 / 85.4"),
    "Object Crop": ("78.0 / 83.1 / 82.6", "72.1 / 72.9 / 68.6", "81.9 / 89.4 / 91.2"),
    "10 Crop": ("", "", "81.1 / 89.5 / 89.1"),
    "Saliency Crop": ("72.4 / 80.7 / 78.8", "67.8 / 70.7 / 63.9", "77.3 / 86.9 / 89.6"),
    "MP-Object": ("1.8 / 2.8 / 3.1", "0.2 / 0.5 / 0.7", "81.9 / 89.4 / 91.2"),
    "10 Shift": ("", "", "83.4 / 90.3 / 92.1"),
    "1 Shift": ("76.8 / 83.3 / 81.5", "70.7 / 73.3 / 64.0", "81.2 / 89.1 / 91.3"),
    "Embedded": ("75.1 / 84.2 / 78.1", "70.8 / 77.6 / 67.7", "78.4 / 87.4 / 85.4"),
}

# Top-5 accuracy (%) at TABLE_NORM: their Table 3.
FIXED_NORM_ACCURACY = {
    "MP-Image": ("11.7 / 16.2 / 14.8", "8.6 / 17.9 / 12.4"),
    "Object Crop": ("54.0 / 59.7 / 51.8", "52.3 / 61.3 / 48.7"),
    "10 Crop": ("47.8 / 56.2 / 39.7", "45.2 / 56.7 / 33.2"),
    "Saliency Crop": ("45.1 / 53.8 / 52.3", "43.4 / 54.4 / 48.7"),
    "MP-Object": ("10.4 / 19.3 / 16.8", "15.0 / 22.9 / 20.0"),
    "10 Shift": ("36.3 / 46.6 / 33.6", "55.1 / 62.4 / 42.6"),
    "1 Shift": ("33.0 / 43.9 / 31.9", "49.9 / 57.6 / 40.0"),
    "Embedded": ("51.0 / 62.0 / 48.4", "59.7 / 69.4 / 55.2"),
}

# The factor by which the norm must grow: their Table 4.
GROWTH_FACTORS = {
    "Object Crop": ("14.4 / 25.9 / 17.2", "6.2 / 6.3 / 5.0"),
    "10 Shift": ("9.2 / 19.4 / 8.6", "4.9 / 5.6 / 3.0"),
    "1 Shift": ("8.4 / 18.2 / 8.8", "4.5 / 5.1 / 3.0"),
}

# The norms at which a perturbation becomes visible, in 0-255 units: their supplement, 1.2.
VISIBILITY_THRESHOLDS = {"BFGS": {"l1": 15, "linf": 100}, "Sign": {"l1": 15, "linf": 15}}
