//! Creating and destroying expert groups and plans.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use comm::Communicator;
use comm::experts::{ExpertGroup, Plan};
use iccl_core::lock;
use iccl_ffi::arguments::write_result;
use iccl_ffi::error::entry;
use iccl_ffi::handles::Table;
use iccl_ffi::recording::{self, group_entry};

use super::config::{
    group_field, infinicclEpGroupConfig_t, infinicclEpLayerConfig_t, layer_field, read_layer,
};
use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::infinicclResult_t;
use crate::versioned::Versioned;

/// An expert group: one rank's handle on the experts of a mixture-of-experts model, which are
/// spread over a communicator. Dispatch sends each token to the experts that it selects, where each
/// selection becomes one row of a receive buffer. Combine sums those rows on the token's rank.
pub type infinicclEpGroup_t = *mut c_void;

/// A plan: the routing of one batch through one layer, which is valid from one prepare to the next.
/// Each microbatch in flight needs its own plan.
pub type infinicclEpPlan_t = *mut c_void;

pub(super) struct Group {
    pub comm: Communicator,
    pub hidden: usize,
    pub experts: Mutex<ExpertGroup>,
}

static GROUPS: Table<Arc<Group>> =
    Table::new(0xCA, "group", "an expert group that has not been destroyed");

pub(super) static PLANS: Table<(Arc<Group>, Mutex<Plan>)> =
    Table::new(0xCB, "plan", "a plan that has not been destroyed");

/// Creates an expert group. Every rank of `comm` must call this, so an invalid `config` makes
/// `comm` fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclEpGroupCreate(
    group: *mut infinicclEpGroup_t,
    comm: infinicclComm_t,
    config: *const infinicclEpGroupConfig_t,
) -> infinicclResult_t {
    let make = || {
        recording::reject_in_group()?;
        let comm = Communicator::clone(&*COMMUNICATORS.get(comm)?);
        // SAFETY: the header requires `config` to be null or as long as it claims.
        let fields = unsafe { infinicclEpGroupConfig_t::read("config", config) };
        let checked = fields.and_then(|it| Ok((it.check(comm.size())?, it.hidden_dim as usize)));
        // Abort on an error, since the other ranks would otherwise wait for this one.
        let (config, hidden) = checked.inspect_err(|_| comm.abort())?;
        GROUPS.insert(|| {
            let experts = ExpertGroup::new(&comm, config).map_err(group_field)?.into();
            Ok(Arc::new(Group { comm, hidden, experts }))
        })
    };
    // SAFETY: the header requires `group` to be null or writable.
    group_entry("infinicclEpGroupCreate", || unsafe { write_result("group", group, make) })
}

/// Destroys the handle. The group itself lasts as long as its plans, and the rank does not leave
/// the communicator before then.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclEpGroupDestroy(group: infinicclEpGroup_t) -> infinicclResult_t {
    entry("infinicclEpGroupDestroy", || GROUPS.remove(group).map(drop))
}

/// Returns in `*bytes` the size of a plan for `layer`, not counting the buffers that the group's
/// plans share.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclEpPlanSize(
    group: infinicclEpGroup_t,
    layer: *const infinicclEpLayerConfig_t,
    bytes: *mut usize,
) -> infinicclResult_t {
    // SAFETY: the header requires `layer` to be null or as long as it claims, and `bytes` to be
    // null or writable.
    entry("infinicclEpPlanSize", || unsafe {
        let (group, layer) = (GROUPS.get(group)?, read_layer(layer)?);
        write_result("bytes", bytes, || lock(&group.experts).plan_bytes(layer).map_err(layer_field))
    })
}

/// Allocates a plan and all the memory that its steps need. No other rank takes part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclEpPlanCreate(
    plan: *mut infinicclEpPlan_t,
    group: infinicclEpGroup_t,
    layer: *const infinicclEpLayerConfig_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `layer` to be null or as long as it claims, and `plan` to be null
    // or writable.
    entry("infinicclEpPlanCreate", || unsafe {
        let (group, layer) = (GROUPS.get(group)?, read_layer(layer)?);
        let make = || lock(&group.experts).plan(layer).map_err(layer_field);
        write_result("plan", plan, || PLANS.insert(|| Ok((Arc::clone(&group), make()?.into()))))
    })
}

/// Returns in `*rows` how many rows a receive buffer must have. That is the capacity or, in an
/// eager group, the total from the latest prepare.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclEpPlanRows(
    plan: infinicclEpPlan_t,
    rows: *mut usize,
) -> infinicclResult_t {
    let count = || Ok(lock(&PLANS.get(plan)?.1).rows());
    // SAFETY: the header requires `rows` to be null or writable.
    entry("infinicclEpPlanRows", || unsafe { write_result("rows", rows, count) })
}

/// Frees a plan, after waiting until the device has finished with it. A graph that uses the plan
/// must not be replayed afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclEpPlanDestroy(plan: infinicclEpPlan_t) -> infinicclResult_t {
    entry("infinicclEpPlanDestroy", || PLANS.remove(plan).map(drop))
}
