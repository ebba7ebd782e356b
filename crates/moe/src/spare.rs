//! Zeroes the rows that no token has: the padding, and those after the last.

use crate::Routes;

/// An array with an entry for each row.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Column {
    pub first: *mut u8,
    pub row_bytes: usize,
}

impl Column {
    pub(crate) const NONE: Self = Self { first: std::ptr::null_mut(), row_bytes: 0 };
}

/// What becomes of the spare rows of a job's outputs. On CUDA, the first blocks of its grid find
/// them while the others copy, since in a kernel of their own that would add up to a quarter.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Spare {
    pub blocks: usize,
    columns: [Column; 3],
}

impl Spare {
    pub(crate) const KEPT: Self = Self { blocks: 0, columns: [Column::NONE; 3] };

    pub(crate) fn cleared(routes: &Routes, columns: [Column; 3]) -> Self {
        // One for the padding of each expert, and many for the end, which may be long.
        Self { blocks: 32 + if routes.pad_offsets.is_null() { 0 } else { routes.width }, columns }
    }

    /// # Safety
    ///
    /// The map and the columns are in host memory, at their full lengths.
    pub(crate) unsafe fn clear(&self, routes: &Routes) {
        if self.blocks == 0 {
            return;
        }
        let mut is_spare = vec![true; routes.rows];
        // SAFETY: the caller vouches for the map.
        for route in (0..routes.tokens).flat_map(|token| unsafe { routes.of(token) }) {
            is_spare[route.row] = false;
        }
        for row in (0..routes.rows).filter(|&row| is_spare[row]) {
            for Column { first, row_bytes } in self.columns {
                // SAFETY: the caller vouches for that many rows.
                unsafe { first.add(row * row_bytes).write_bytes(0, row_bytes) };
            }
        }
    }
}
