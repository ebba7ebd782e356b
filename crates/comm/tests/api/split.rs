//! Communicators made from another.

use comm::{Communicator, ErrorKind};

use crate::harness::{assert_in_step, on_ranks};

/// The ranks in `parent` of the members of `child`, in their new order.
fn members(parent: &Communicator, child: &Communicator) -> Vec<u8> {
    let mut members = vec![u8::MAX; child.size()];
    child.all_gather(&[parent.rank() as u8], &mut members).unwrap();
    assert_eq!(usize::from(members[child.rank()]), parent.rank());
    members
}

#[test]
fn ranks_are_grouped_by_colour_and_ordered_by_key_then_rank() {
    let top = Some(u32::MAX);
    let wishes = [(top, 5), (Some(0), 0), (top, i64::MIN), (None, 0), (top, 5)];
    on_ranks(wishes.len(), |comm| {
        let (color, key) = wishes[comm.rank()];
        let child = comm.split(color, key).unwrap();
        let expected = color.map(|color| if color == 0 { vec![1] } else { vec![2, 0, 4] });
        assert_eq!(child.map(|child| members(comm, &child)), expected);
        assert_in_step(comm);
    });
}

#[test]
fn a_child_fails_on_its_own() {
    on_ranks(2, |comm| {
        let [doomed, sibling] = [(); 2].map(|()| comm.split(Some(0), 0).unwrap().unwrap());
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            doomed.abort();
        }
        assert_eq!(doomed.barrier().unwrap_err().kind(), ErrorKind::Aborted);
        assert_in_step(comm);
        assert_in_step(&sibling);
    });
}

#[test]
fn a_child_outlives_its_parent_and_can_be_split_again() {
    on_ranks(3, |comm| {
        let parent = comm.split(Some(0), 0).unwrap().unwrap();
        let child = parent.split(Some(0), -(comm.rank() as i64)).unwrap().unwrap();
        child.barrier().unwrap();
        parent.abort();
        drop(parent);
        let grandchild = child.split(Some(0), 0).unwrap().unwrap();
        assert_eq!(members(comm, &grandchild), [2, 1, 0]);
    });
}
