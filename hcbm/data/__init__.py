"""The data set type, its images and subsets, and the checks that every source gets."""
