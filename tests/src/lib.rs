//! What the tests on real processes share.
