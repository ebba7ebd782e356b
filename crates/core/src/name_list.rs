//! NCCL's syntax for choosing network interfaces and adapters by name.

/// Name prefixes, separated by commas. After `=` they are whole names, and after `^` the list says
/// what to exclude.
#[derive(Clone, Copy)]
pub struct NameList<'a> {
    /// Whether the names that match are the ones to avoid.
    pub excludes: bool,
    is_exact: bool,
    entries: &'a str,
}

impl<'a> NameList<'a> {
    /// Reads a list such as `eth,ib` or `^=mlx5_1`.
    pub fn new(text: &'a str) -> Self {
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (is_exact, entries) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        Self { excludes, is_exact, entries }
    }

    /// The entries, in order.
    pub fn entries(self) -> impl Iterator<Item = &'a str> {
        self.entries.split(',').map(str::trim).filter(|entry| !entry.is_empty())
    }

    /// Whether `entry` stands for `name`.
    pub fn matches(self, entry: &str, name: &str) -> bool {
        if self.is_exact { name == entry } else { name.starts_with(entry) }
    }
}
