//! The numbers of reduction operators: a library's own, and the scaled sums that a program creates.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use comm::{Call, DataType, ReduceOp, Scale};
use iccl_core::lock;

use crate::arguments::{choose, non_null};
use crate::error::{CError, Outcome};
use crate::handles::Handle;

/// One library's operators. Those that are built in have the first numbers, and using them takes no
/// lock.
pub struct Operators {
    built_in: &'static [Option<ReduceOp>],
    created: Mutex<Created>,
}

struct Created {
    /// Each operator's communicator and scale.
    by_number: BTreeMap<c_int, (usize, Scale)>,
    /// Numbers are used in turn, so that a destroyed operator does not soon become another.
    next: c_int,
}

impl Operators {
    /// Creates the table of a library whose enum has `built_in`, in that order. A number that is
    /// `None` there is never valid.
    pub const fn new(built_in: &'static [Option<ReduceOp>]) -> Self {
        let created = Created { by_number: BTreeMap::new(), next: built_in.len() as c_int };
        Self { built_in, created: Mutex::new(created) }
    }

    /// Creates a scaled sum for the communicator `comm`, and returns its number. `residence` is 0 if
    /// `scalar` is in device memory, and 1 if it is in host memory, as in NCCL.
    ///
    /// # Safety
    ///
    /// Unless it is null, `scalar` is as [`Scale::on_device`] or [`Scale::read`] requires.
    pub unsafe fn create(
        &self,
        comm: Handle,
        scalar: *const c_void,
        dtype: DataType,
        residence: c_int,
    ) -> Outcome<c_int> {
        non_null("scalar", scalar)?;
        let makers: [unsafe fn(_, _) -> Scale; 2] = [Scale::on_device, Scale::read];
        let make = choose("residence", residence, &makers)?;
        // SAFETY: the caller vouches for `scalar`, in the memory that `residence` names.
        let scale = unsafe { make(scalar, dtype) };
        let Created { by_number, next } = &mut *lock(&self.created);
        let first = self.built_in.len() as c_int;
        let free = (*next..c_int::MAX).chain(first..*next).find(|it| !by_number.contains_key(it));
        let number = free.ok_or_else(|| CError::usage("all numbers of operators are in use"))?;
        by_number.insert(number, (comm.addr(), scale));
        *next = number + 1;
        Ok(number)
    }

    /// Destroys an operator of `comm`. Calls that have been made with it keep their scale.
    pub fn destroy(&self, comm: Handle, number: c_int) -> Outcome {
        let mut created = lock(&self.created);
        if created.scale(comm, number).is_none() {
            let problem = format_args!("is {number}, but must have been created for `comm`");
            return Err(CError::argument("op", problem));
        }
        created.by_number.remove(&number);
        Ok(())
    }

    /// Destroys the operators of `comm`, whose handle is being destroyed.
    pub fn destroy_all(&self, comm: Handle) {
        lock(&self.created).by_number.retain(|_, (owner, _)| *owner != comm.addr());
    }

    /// Returns the call that `reduce` builds, with the operator `number` of `comm`.
    #[inline(always)]
    pub fn apply<B>(
        &self,
        comm: Handle,
        number: c_int,
        reduce: impl FnOnce(ReduceOp) -> Call<B>,
    ) -> Outcome<Call<B>> {
        let (op, scale) = match self.built_in.get(number as usize) {
            Some(&Some(op)) => (op, None),
            _ => (ReduceOp::Sum, Some(self.created_scale(comm, number)?)),
        };
        let call = reduce(op);
        Ok(match scale {
            Some(scale) => call.scaled(scale),
            None => call,
        })
    }

    #[cold]
    fn created_scale(&self, comm: Handle, number: c_int) -> Outcome<Scale> {
        lock(&self.created).scale(comm, number).ok_or_else(|| {
            let rule = "or one that was created for `comm` and has not been destroyed";
            CError::argument(
                "op",
                format_args!("is {number}, but must be a built-in operator, {rule}"),
            )
        })
    }
}

impl Created {
    fn scale(&self, comm: Handle, number: c_int) -> Option<Scale> {
        self.by_number.get(&number).filter(|it| it.0 == comm.addr()).map(|it| it.1)
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    #[test]
    fn numbers_wrap_around_those_in_use_and_go_with_their_communicator() {
        let operators = Operators::new(&[Some(ReduceOp::Sum); 5]);
        let [one, other] = [1, 2].map(ptr::without_provenance_mut);
        // SAFETY: the scalar is an `i32` in host memory.
        let create = |comm| unsafe {
            operators.create(comm, ptr::from_ref(&2).cast(), DataType::I32, 1).unwrap()
        };
        assert_eq!(create(one), 5);
        lock(&operators.created).next = c_int::MAX - 1;
        assert_eq!([create(other), create(other)], [c_int::MAX - 1, 6]);
        operators.destroy_all(other);
        assert_eq!(Vec::from_iter(lock(&operators.created).by_number.keys().copied()), [5]);
    }
}
