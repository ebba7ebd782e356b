//! Which of several launchers has started this process.
//!
//! Launchers nest in any order, and their variables are inherited. The innermost is the one whose
//! variables the fewest ancestors share. Some launchers also bring the submitter's variables from
//! another process, so that those look as fresh as their own; then the parent's name tells.

use iccl_core::settings::Env;
use iccl_core::{Fault, Result};

use super::ancestors::Ancestors;
use super::launcher::Launcher::{self, Icclrun, OpenMpi, Pals, Plain, Pmi, Pmix, Srun, Torchrun};
use super::slurm;

/// The innermost of `present`, if that leaves any. `ask_size` asks PMIx, which has no such variable.
pub(super) fn choose(
    env: &Env<'_>,
    mut present: Vec<Launcher>,
    ancestors: &Ancestors,
    ask_size: &dyn Fn() -> Result<usize>,
) -> Result<Option<Launcher>> {
    let age = |launcher: Launcher| ancestors.age(env, &launcher.signature());
    // How far up its daemon is, if that may have set its variables.
    let daemon = |launcher: Launcher| {
        let is_daemon =
            |name: &str| launcher.traits().daemons.iter().any(|it| name.starts_with(it));
        ancestors.0.iter().skip(1).take(age(launcher)).position(|it| is_daemon(&it.name))
    };
    present.retain(|&launcher| match launcher {
        Srun => !slurm::is_in_interactive_shell(env, ancestors, age(Srun)),
        Pmi => !slurm::has_pmi(env) || age(Pmi) < age(Srun) || daemon(Pmi).is_some(),
        Pmix => !slurm::has_pmix(env),
        _ => true,
    });
    let has_address =
        ["MASTER_ADDR", "INFINICCL_RENDEZVOUS"].iter().any(|it| env.get(it).is_some());

    // These two set PMIx's variables themselves.
    let has_set_pmix = |&it: &Launcher| {
        matches!(it, OpenMpi | Pals) && it.agrees_with(Pmix, env) && age(it) <= age(Pmix)
    };
    if present.iter().any(has_set_pmix) {
        present.retain(|&launcher| launcher != Pmix);
    }
    let agree = |first: Launcher, other: Launcher| {
        let is_pmix_size = |size: String| ask_size().ok().is_none_or(|it| it.to_string() == size);
        let size = first.claim(env).1.filter(|_| other.claim(env).1.is_none());
        first.agrees_with(other, env) && size.is_none_or(is_pmix_size)
    };

    // These two set the plain variables themselves.
    let has_set_plain = |launcher: Launcher| {
        // A rank's children may get its rank and size by chance, but not its port too.
        let has_own_port =
            age(launcher) > 1 && ancestors.age(env, &["MASTER_PORT"]) < age(launcher);
        matches!(launcher, Icclrun | Torchrun)
            && launcher.agrees_with(Plain, env)
            && age(launcher) <= age(Plain)
            && !has_own_port
    };
    // A script may have copied a launcher's rank and size, and given no way to meet.
    let is_copied =
        |launcher: Launcher| launcher != Plain && !has_address && agree(Plain, launcher);
    if present.contains(&Plain) && present.iter().any(|&it| has_set_plain(it) || is_copied(it)) {
        present.retain(|&launcher| launcher != Plain);
    }
    let least = present.iter().map(|&launcher| age(launcher)).min().unwrap_or_default();
    let has_plain = present.contains(&Plain);
    present.retain(|&launcher| age(launcher) == least);

    let parents = present.iter().filter_map(|&launcher| Some((daemon(launcher)?, launcher)));
    if let Some((_, parent)) = parents.min_by_key(|&(distance, _)| distance) {
        // A wrapper that has replaced itself with this process leaves no trace of having set these.
        present.retain(|&launcher| launcher == parent || launcher == Plain);
    } else if least == Ancestors::OLDEST && slurm::may_have_started_daemons(env, &present) {
        present.retain(|&launcher| launcher != Srun);
    }
    match present[..] {
        // It had set them otherwise, so they have been changed since.
        [Icclrun, ..] if has_plain && env.get("INFINICCL_JOB_SECRET").is_some() => Ok(Some(Plain)),
        [Torchrun, ..] if has_plain => Ok(Some(Plain)),
        [first, ..] => match present.iter().find(|other| !agree(first, **other)) {
            None => Ok(Some(first)),
            Some(other) => Err(Fault::Usage(format!(
                "cannot tell which launcher has started this process: {} or {}; remove the \
                 other's rank, as in `env -u {} PROGRAM`",
                first.describe(env),
                other.describe(env),
                first.traits().rank,
            ))
            .into()),
        },
        [] => Ok(None),
    }
}
