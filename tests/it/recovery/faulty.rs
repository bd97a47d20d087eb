//! An object store that fails as it is told to.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::*;
use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    /// The call does nothing, and fails.
    Error,
    /// The call does its work, and fails.
    LostReply,
    /// Half of the bytes are written or read, and the call succeeds.
    Short,
    /// One bit is written or read wrong, and the call succeeds.
    Flip,
    /// A write fails, and any other call works.
    DiskFull,
}

type Schedule = dyn Fn(usize) -> Option<Fault> + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Faulty(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    objects: Arc<InMemory>,
    calls: usize,
    schedule: Option<Box<Schedule>>,
}

impl Faulty {
    /// `schedule` is given each call's number, counted from now.
    pub(super) fn fail(&self, schedule: impl Fn(usize) -> Option<Fault> + Send + Sync + 'static) {
        let mut state = self.0.lock();
        (state.calls, state.schedule) = (0, Some(Box::new(schedule) as _));
    }

    pub(super) fn calls(&self) -> usize {
        self.0.lock().calls
    }

    pub(super) fn contents(&self) -> InMemory {
        self.objects().fork()
    }

    pub(super) fn set_contents(&self, objects: InMemory) {
        self.0.lock().objects = Arc::new(objects);
    }

    fn objects(&self) -> Arc<InMemory> {
        self.0.lock().objects.clone()
    }

    fn next_fault(&self) -> Option<Fault> {
        let mut state = self.0.lock();
        state.calls += 1;
        state.schedule.as_ref()?(state.calls - 1)
    }

    async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce(Arc<InMemory>, Option<Fault>) -> F,
    ) -> Result<T> {
        match self.next_fault() {
            Some(Fault::Error) => Err(injected()),
            Some(Fault::LostReply) => work(self.objects(), None).await.and_then(|_| Err(injected())),
            fault => work(self.objects(), fault).await,
        }
    }
}

fn injected() -> Error {
    Error::Generic { store: "faulty", source: "an injected failure".into() }
}

fn garble(bytes: Bytes, fault: Option<Fault>) -> Bytes {
    let (mut bytes, middle) = (bytes.to_vec(), bytes.len() / 2);
    match fault {
        Some(Fault::Short) => bytes.truncate(middle),
        Some(Fault::Flip) if !bytes.is_empty() => bytes[middle] ^= 4,
        _ => {}
    }
    bytes.into()
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.call(|objects, fault| async move {
            match fault {
                Some(Fault::DiskFull) => Err(injected()),
                _ => objects.put_opts(path, garble(payload.into(), fault).into(), options).await,
            }
        })
        .await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.call(|objects, fault| async move {
            let found = objects.get_opts(path, options).await?;
            let (meta, attributes) = (found.meta.clone(), found.attributes.clone());
            let bytes = garble(found.bytes().await?, fault);
            Ok(GetResult {
                range: 0..bytes.len() as u64,
                payload: GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed()),
                meta,
                attributes,
            })
        })
        .await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Path| {
            let store = store.clone();
            async move { store.call(|objects, _| async move { objects.delete(&path).await.map(|()| path.clone()) }).await }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, listing) = (self.clone(), self.objects().list(prefix));
        stream::once(async move { store.call(|_, _| async { Ok(listing) }).await }).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.call(|objects, _| async move { objects.list_with_delimiter(prefix).await }).await
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        Err(injected())
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.call(|objects, _| async move { objects.copy_opts(from, to, options).await }).await
    }
}

impl fmt::Debug for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("faulty")
    }
}
