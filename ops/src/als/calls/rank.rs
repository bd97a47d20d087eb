//! Ranking one side's candidates for rows of a side, a chunk of rows at a time on the compute threads.

use std::sync::Arc;

use cairnflow_kernels::topk::{Hit, Query};
use datafusion::arrow::array::{Float32Array, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::node::Batches;
use crate::als::model::{Candidates, Side};
use crate::als::{Model, isa};

/// A chunk has at most this many rows, and about this many results.
const CHUNK_ROWS: usize = 1020;
const CHUNK_HITS: usize = 1 << 16;

/// The candidates that each row may not be given.
pub(super) enum Excluded {
    Nothing,
    Itself,
    /// The items that a user of the model has rated.
    Seen,
    /// Rising lists, by row.
    Listed(Vec<Vec<u32>>),
}

pub(super) struct RankJob {
    pub(super) model: Model,
    pub(super) asking: Arc<Side>,
    pub(super) ranked: Arc<Side>,
    pub(super) excluded: Excluded,
    pub(super) top_k: usize,
}

pub(super) fn ranking_schema(asking: Field, ranked: Field) -> SchemaRef {
    Arc::new(Schema::new(vec![
        asking,
        ranked,
        Field::new("score", DataType::Float32, false),
        Field::new("rank", DataType::Int64, false),
    ]))
}

impl RankJob {
    /// The rankings of `rows`, which rise, as rows of [`ranking_schema`].
    pub(super) async fn into_batches(
        self,
        rows: Vec<u32>,
        among: Option<SendableRecordBatchStream>,
        schema: SchemaRef,
    ) -> Result<Batches> {
        let (asking, ranked) = (self.asking.clone(), self.ranked.clone());
        let to_batch = move |rows: &[u32], rankings: Vec<Vec<Hit>>| {
            let owners = rows.iter().zip(&rankings).flat_map(|(&row, hits)| std::iter::repeat_n(row, hits.len()));
            let hits = rankings.concat();
            let columns = vec![
                asking.ids.at(owners.collect::<Vec<_>>())?,
                ranked.ids.at(hits.iter().map(|hit| hit.row).collect::<Vec<_>>())?,
                Arc::new(Float32Array::from_iter_values(hits.iter().map(|hit| hit.score))),
                Arc::new(Int64Array::from(rankings.iter().flat_map(|hits| 1..=hits.len() as i64).collect::<Vec<_>>())),
            ];
            Ok(RecordBatch::try_new(schema.clone(), columns)?)
        };
        Ok(self.run(rows, among, to_batch).await?.try_filter(|batch| std::future::ready(batch.num_rows() > 0)).boxed())
    }

    /// Gives each chunk of `rows` and its rankings to `digest`, and streams the results in order.
    pub(super) async fn run<T: Send + 'static>(
        self,
        rows: Vec<u32>,
        among: Option<SendableRecordBatchStream>,
        digest: impl Fn(&[u32], Vec<Vec<Hit>>) -> Result<T> + Send + Sync + 'static,
    ) -> Result<BoxStream<'static, Result<T>>> {
        let environment = self.model.0.info.environment.clone();
        let candidates = match among {
            None => self.ranked.all_candidates(&self.model).await?,
            Some(among) => {
                let among = self.model.read_rows(&self.ranked, among).await?;
                let (ranked, shelf) = (self.ranked.clone(), self.model.0.shelf.clone());
                environment.compute(move || ranked.candidates(among.into_iter(), &shelf)).await?
            }
        };

        let in_flight = 2 * environment.threads().current_num_threads();
        let hits_each = self.top_k.min(candidates.ranker.candidates()).max(1);
        let chunk_rows = (CHUNK_HITS / hits_each).min(rows.len().div_ceil(in_flight)).clamp(1, CHUNK_ROWS);
        let chunks: Vec<Vec<u32>> = rows.chunks(chunk_rows).map(<[u32]>::to_vec).collect();
        let (job, digest) = (Arc::new(self), Arc::new(digest));
        let rank_chunk = move |rows: Vec<u32>| {
            let (job, digest, candidates, environment) =
                (job.clone(), digest.clone(), candidates.clone(), environment.clone());
            async move {
                let seen =
                    if matches!(job.excluded, Excluded::Seen) { job.model.seen_by(&rows).await? } else { Vec::new() };
                environment.compute(move || digest(&rows, job.rank(&rows, &seen, &candidates)?)).await
            }
        };
        Ok(stream::iter(chunks).map(rank_chunk).buffered(in_flight).boxed())
    }

    fn rank(&self, rows: &[u32], seen: &[Vec<u32>], candidates: &Candidates) -> Result<Vec<Vec<Hit>>> {
        let queries = rows.iter().enumerate().map(|(place, row)| Query {
            factors: self.asking.factors.row(*row as usize),
            offset: self.asking.offset(*row),
            excluded: match &self.excluded {
                Excluded::Nothing => &[],
                Excluded::Itself => std::slice::from_ref(row),
                Excluded::Seen => &seen[place],
                Excluded::Listed(lists) => &lists[*row as usize],
            },
        });
        Ok(candidates.ranker.top_k(isa()?, &queries.collect::<Vec<_>>(), self.top_k))
    }
}
