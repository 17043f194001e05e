//! A spool in memory that checks its limit, and may fail like a disk.

use fastrand::Rng;
use hashbrown::HashMap;
use pgbraid_core::apply::{Spool, SpoolError};
use pgbraid_core::protocol::Xid;

#[derive(Debug)]
pub struct Memory {
    files: HashMap<Xid, Vec<u8>>,
    limit: u64,
    faults: Option<Rng>,
}

impl Memory {
    pub fn new(limit: u64, faults: Option<Rng>) -> Box<Self> {
        Box::new(Self { files: HashMap::new(), limit, faults })
    }

    fn try_disk(&mut self) -> Result<(), SpoolError> {
        if self.faults.as_mut().is_some_and(|rng| rng.u8(..100) == 0) {
            Err("a fault".into())
        } else {
            Ok(())
        }
    }
}

impl Spool for Memory {
    fn write(&mut self, xid: Xid, offset: u64, bytes: &[u8]) -> Result<(), SpoolError> {
        self.try_disk()?;
        let file = self.files.entry(xid).or_default();
        assert_eq!(file.len() as u64, offset, "a file is written anywhere but at its end");
        file.extend(bytes);
        assert!(
            self.files.values().map(Vec::len).sum::<usize>() as u64 <= self.limit,
            "the spool is past its limit"
        );
        Ok(())
    }

    fn read(&mut self, xid: Xid, offset: u64, bytes: &mut [u8]) -> Result<(), SpoolError> {
        self.try_disk().map(|()| bytes.copy_from_slice(&self.files[&xid][offset as usize..][..bytes.len()]))
    }

    fn truncate(&mut self, xid: Xid, length: u64) {
        self.files.entry(xid).or_default().truncate(length as usize);
    }
}
