//! The counts and displacements of a vector collective's buffer.

use std::ops::Range;
use std::sync::Arc;

use crate::{ErrorDetail, Result};

/// The count and displacement of each rank's block in a vector (`_v`) collective, in elements.
///
/// A layout is checked when it is made and is cheap to clone, so keep one that is used again.
/// The default has no blocks; it suits a rank whose layout is ignored.
#[doc(alias("counts", "displacements", "displs"))]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blocks(Arc<Layout>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Layout {
    ranges: Vec<Range<usize>>,
    /// The ranks whose blocks are not empty, by their starts.
    order: Vec<usize>,
    span: usize,
    overlap: Option<(usize, usize)>,
}

impl Blocks {
    /// Blocks of `counts[rank]` elements that follow each other without gaps.
    ///
    /// # Errors
    ///
    /// If the counts add up to more than `usize` holds.
    pub fn packed(counts: &[usize]) -> Result<Self> {
        let offsets = counts.iter().scan(0_usize, |next, &count| {
            Some(std::mem::replace(next, next.saturating_add(count)))
        });
        Self::from_pairs(counts, offsets)
    }

    /// Blocks of `counts[rank]` elements that start at `offsets[rank]`, in any order.
    ///
    /// Blocks that are only read may overlap. The offset of an empty block is ignored.
    ///
    /// # Errors
    ///
    /// If the slices differ in length, or a block ends beyond what `usize` holds.
    pub fn with_offsets(counts: &[usize], offsets: &[usize]) -> Result<Self> {
        if offsets.len() != counts.len() {
            let problem = format!("has {} entries for {} counts", offsets.len(), counts.len());
            return Err(ErrorDetail::argument("offsets", problem));
        }
        Self::from_pairs(counts, offsets.iter().copied())
    }

    fn from_pairs(counts: &[usize], offsets: impl Iterator<Item = usize>) -> Result<Self> {
        let ranges = counts.iter().zip(offsets).enumerate().map(|(rank, (&count, offset))| {
            match offset.checked_add(count) {
                Some(_) if count == 0 => Ok(0..0),
                Some(end) => Ok(offset..end),
                None => Err(ErrorDetail::argument(
                    "counts",
                    format!("gives rank {rank} {count} elements at {offset}, which overflows"),
                )),
            }
        });
        let mut layout = Layout { ranges: ranges.collect::<Result<_>>()?, ..Layout::default() };
        layout.survey();
        Ok(Self(Arc::new(layout)))
    }

    /// Replaces the blocks with one of `ranges` for each rank. Unless a clone is still in use, that
    /// reuses their memory.
    #[doc(hidden)]
    pub fn set_ranges(&mut self, ranges: impl IntoIterator<Item = Range<usize>>) {
        let layout = Arc::make_mut(&mut self.0);
        layout.ranges.clear();
        layout.ranges.extend(ranges.into_iter().map(|it| if it.is_empty() { 0..0 } else { it }));
        layout.survey();
    }

    /// These blocks, with `factor` elements in place of each. Their span must not overflow.
    #[doc(hidden)]
    #[must_use]
    pub fn times(&self, factor: usize) -> Self {
        let mut blocks = Self::default();
        blocks.set_ranges(self.ranges().iter().map(|it| it.start * factor..it.end * factor));
        blocks
    }

    /// Each rank's elements. An empty block is `0..0`.
    #[inline]
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.0.ranges
    }

    /// The length of the shortest buffer that holds every block.
    #[inline]
    pub fn span(&self) -> usize {
        self.0.span
    }

    /// Two ranks whose blocks share an element, if there are any.
    #[doc(hidden)]
    #[inline]
    pub fn overlap(&self) -> Option<(usize, usize)> {
        self.0.overlap
    }
}

impl Layout {
    /// Recomputes the fields that are derived from the ranges.
    fn survey(&mut self) {
        let Self { ranges, order, span, overlap } = self;
        order.clear();
        order.reserve(ranges.len());
        order.extend((0..ranges.len()).filter(|&rank| !ranges[rank].is_empty()));
        order.sort_unstable_by_key(|&rank| (ranges[rank].start, rank));
        let mut neighbours = order.windows(2).map(|pair| (pair[0], pair[1]));
        *overlap = neighbours.find(|&(first, second)| ranges[first].end > ranges[second].start);
        *span = ranges.iter().map(|range| range.end).max().unwrap_or(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_blocks_follow_each_other() {
        let blocks = Blocks::packed(&[2, 0, 3]).unwrap();
        assert_eq!(blocks.ranges(), [0..2, 0..0, 2..5]);
        assert_eq!((blocks.span(), blocks.overlap()), (5, None));
    }

    #[test]
    fn new_ranges_leave_clones_alone() {
        let mut blocks = Blocks::packed(&[1, 1]).unwrap();
        let clone = blocks.clone();
        blocks.set_ranges([2..5, 9..9, 0..3]);
        assert_eq!(blocks, Blocks::with_offsets(&[3, 0, 3], &[2, 0, 0]).unwrap());
        assert_eq!(clone.ranges(), [0..1, 1..2]);
    }

    #[test]
    fn overlap_is_found_in_any_order_and_ignores_empty_blocks() {
        let apart = Blocks::with_offsets(&[2, 0, 2], &[2, 1000, 0]).unwrap();
        assert_eq!((apart.span(), apart.overlap()), (4, None));
        let touching = Blocks::with_offsets(&[2, 1, 3], &[2, 9, 0]).unwrap();
        assert_eq!(touching.overlap(), Some((2, 0)));
    }

    #[test]
    fn impossible_layouts_name_their_argument() {
        let error = Blocks::packed(&[usize::MAX, 1]).unwrap_err();
        assert_eq!(error.argument(), Some("counts"));
        let error = Blocks::with_offsets(&[1, 1], &[0]).unwrap_err();
        assert_eq!(error.argument(), Some("offsets"));
    }
}
