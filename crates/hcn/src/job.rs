//! Ending a process together with all that it has started.

use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::process::Child;
use std::{io, ptr};

use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
};

/// A child and its descendants. Unless they are released, they end when this is dropped or its owner is killed.
#[derive(Debug)]
pub struct Job(OwnedHandle);

impl Job {
    /// Takes in a child, and whatever it starts from now on.
    pub fn of(child: &Child) -> io::Result<Self> {
        // SAFETY: both arguments are optional, and the handle is ours alone.
        let handle = unsafe { HandleOrNull::from_raw_handle(CreateJobObjectW(ptr::null(), ptr::null())) };
        let job = Self(handle.try_into().map_err(|_| io::Error::last_os_error())?);
        job.set_limits(JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)?;
        // SAFETY: both handles are open.
        succeeded(unsafe { AssignProcessToJobObject(job.0.as_raw_handle(), child.as_raw_handle()) }).map(|()| job)
    }

    /// Lets whatever is still running go on.
    pub fn release(self) -> io::Result<()> {
        self.set_limits(0)
    }

    fn set_limits(&self, flags: u32) -> io::Result<()> {
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        limits.BasicLimitInformation.LimitFlags = flags;
        let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
        // SAFETY: the structure is of that class and size, and outlives the call.
        succeeded(unsafe { SetInformationJobObject(self.0.as_raw_handle(), class, (&raw const limits).cast(), size) })
    }
}

fn succeeded(status: i32) -> io::Result<()> {
    if status == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
