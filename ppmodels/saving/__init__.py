"""Fitted estimators in files. docs/saving.md defines the format."""

from ppmodels.saving.entry import load as load
from ppmodels.saving.entry import read_notes as read_notes
from ppmodels.saving.entry import save as save
