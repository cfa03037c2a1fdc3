models:
  timeout-ms: 60000
  story:
    url: story.mar
  sentiment:
    url: sentiment.mar

dag:
  story: [sentiment, report]
  sentiment: [report]
