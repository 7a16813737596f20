"""`report.html`: one file that shows a result, a sweep or a comparison, and needs no network."""

from protomotions_eval.reporting.report.comparison import write_sweep_report
from protomotions_eval.reporting.report.result import write_report

__all__ = ["write_report", "write_sweep_report"]
