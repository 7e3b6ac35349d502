"""What `audit` has found, as text and as JSON."""

from collections.abc import Sequence
from typing import Any

from modspec.analysis.bounds.wide import show
from modspec.reports.formats import place, table
from modspec.verification.audit import Finding


def audit_json(findings: Sequence[Finding]) -> dict[str, Any]:
    claims = [
        {"subject": c.subject, "line": c.span.line, "quantity": c.quantity, "worst": f.worst}
        | {"nominal": c.nominal, c.kind: c.value, "broken": f.breaks_claim}
        for f in findings
        for c in [f.claim]
    ]
    return {"claims": claims}


def audit_text(findings: Sequence[Finding]) -> str:
    rows = [
        (
            f"{c.subject}, {place(c.span)}",
            c.quantity,
            f"{f.worst:.4g}",
            "" if c.nominal is None else show(c.nominal),
            f"{show(c.value)} {c.kind}",
            "BROKEN" * f.breaks_claim,
        )
        for f in findings
        for c in [f.claim]
    ]
    broken = sum(finding.breaks_claim for finding in findings)
    listed = table(("of", "quantity", "worst found", "nominal", "claim", ""), rows, 2)
    return f"{listed}\n\nthe search broke {broken or 'none'} of {len(findings)} claims"
