"""Requests, token selection, erasure, receipts and the audit."""
