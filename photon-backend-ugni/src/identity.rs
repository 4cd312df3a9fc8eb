//! The credentials that a Cray launcher gives a job.

use std::str::FromStr;

use photon_core::{Result, error};

use crate::sys::{Code, Library};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub device: u32,
    pub ptag: u8,
    pub cookie: u32,
}

impl Identity {
    pub fn from_launcher(library: &Library) -> Result<Self> {
        Self::read(library, |name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    pub fn read(library: &Library, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let cookie = first("PMI_GNI_COOKIE", &variable)?.ok_or_else(|| {
            error!(
                Unavailable,
                "PMI_GNI_COOKIE is not set, so the job has no uGNI credentials: start it with \
                 aprun or srun"
            )
        })?;
        let device = first("PMI_GNI_DEV_ID", &variable)?.unwrap_or(0);
        // SAFETY: the pointers are valid.
        let code = unsafe { (library.get_nic_address)(device, &mut 0, &mut 0) };
        if code != Code::SUCCESS {
            return Err(error!(
                Unavailable,
                "uGNI has no device {device} ({code}): check PMI_GNI_DEV_ID"
            ));
        }
        let given = first("PMI_GNI_PTAG", &variable)?;
        let mut ptag = given.unwrap_or(0);
        if given.is_none() {
            // SAFETY: the pointer is valid.
            unsafe { (library.get_ptag)(device, cookie, &mut ptag) }
                .or_cannot("find the protection tag of PMI_GNI_COOKIE, with PMI_GNI_PTAG unset")?;
        }
        Ok(Self { device, ptag, cookie })
    }
}

/// The first item of a list such as `12:13`.
fn first<T: FromStr>(name: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Option<T>> {
    let Some(list) = variable(name).filter(|list| !list.trim().is_empty()) else { return Ok(None) };
    let item = list.split(':').next().unwrap_or_default().trim();
    item.parse().map(Some).map_err(|_| {
        let bits = size_of::<T>() * 8;
        error!(Setting, "{name} is \"{list}\", but must start with a decimal number of {bits} bits")
    })
}
