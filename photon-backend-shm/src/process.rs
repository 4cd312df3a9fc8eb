//! Copying from and to a neighbour's own memory through the kernel, where that is allowed.

use crate::socket::Name;

/// A neighbour's process.
#[derive(Clone, Copy)]
pub struct Process {
    pub id: libc::pid_t,
    /// Where it keeps its [`Name`], which tells it from a later process with the same id.
    pub name_address: u64,
}

fn part(start: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }
}

impl Process {
    /// Copies `len` bytes at its `address` to `to`, and says whether they were all there. `None` means that
    /// it may not be read, or is not the process of `name`.
    ///
    /// # Safety
    /// The bytes at `to` may be written.
    pub unsafe fn read(self, name: Name, address: u64, to: *mut u8, len: usize) -> Option<bool> {
        let mut found = !name.0;
        let ours = [part((&raw mut found).cast(), 8), part(to, len)];
        let theirs = [part(self.name_address as *const u8, 8), part(address as *const u8, len)];
        // SAFETY: the caller's, and the kernel checks the other side.
        let read =
            unsafe { libc::process_vm_readv(self.id, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) };
        (read >= 8 && found == name.0).then_some(read == len as isize + 8)
    }

    /// The same from `from` to its `address`.
    ///
    /// # Safety
    /// The process has asked for that.
    pub unsafe fn write(
        self,
        name: Name,
        from: *const u8,
        address: u64,
        len: usize,
    ) -> Option<bool> {
        let (ours, theirs) = (part(from, len), part(address as *const u8, len));
        // SAFETY: nothing is read into this process, and the kernel checks both sides.
        unsafe {
            self.read(name, 0, std::ptr::null_mut(), 0)?;
            Some(libc::process_vm_writev(self.id, &ours, 1, &theirs, 1, 0) == len as isize)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mapped_bytes_of_the_named_process_count_as_read() {
        let (name, source, mut found) = (Name(7), [1u8, 2, 3], [0u8; 3]);
        let name_address = (&raw const name.0).expose_provenance() as u64;
        let own = Process { id: std::process::id() as i32, name_address };
        let address = source.as_ptr().expose_provenance() as u64;
        // SAFETY: the destination has three bytes.
        let mut read = |name, address| unsafe { own.read(name, address, found.as_mut_ptr(), 3) };
        assert_eq!(
            [read(name, 8), read(Name(8), address), read(name, address)],
            [Some(false), None, Some(true)]
        );
        assert_eq!(found, source);
    }
}
